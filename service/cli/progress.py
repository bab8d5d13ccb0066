"""A job's progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ragtune import Job
from service.cli.kinds import kind_of
from service.cli.output import duration, note

_LINE_SECONDS = 2.0


class JobProgress:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (SpinnerColumn(), BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        live = console.is_interactive
        self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False) if live else None
        self._row = self._bar.add_task("starting", total=None) if self._bar else None
        self._line, self._printed_at = "", 0.0

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, job: Job) -> None:
        total = (job.budget.trials or 0) * max(len(job.results), 1) or None
        line = _describe(job, total)
        if self._bar and self._row is not None:
            self._bar.update(self._row, description=line, completed=job.trials_done, total=total, refresh=True)
        elif line != self._line and not job.ended and time.monotonic() > self._printed_at + _LINE_SECONDS:
            self._line, self._printed_at = line, time.monotonic()
            note(line)


def _describe(job: Job, total: int | None) -> str:
    parts = [f"{job.trials_done}/{total} trials" if total else f"{job.trials_done} trials"]
    for result in job.results:
        figures = f"best {duration(result.best_seconds, result.timing)}, {result.speedup:.2f}x the default"
        parts.append(figures if result.confirmed else f"{figures} (unconfirmed)")
    if job.waiting_for:
        parts.append(f"waiting for {job.waiting_for}")
    elif not job.results:
        parts.append(kind_of(job).opening(job))
    elif total and job.trials_done >= total:
        parts.append("timing the finalists")
    return "; ".join(parts)
