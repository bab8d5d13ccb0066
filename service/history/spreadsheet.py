"""Trials as CSV."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import history, jobs
from db.models import Trial
from service.views import moment

_COLUMNS = (
    *("job_id", "trial_id", "number", "workload_hash", "kind", "device_class", "threads", "device", "timing"),
    *("status", "seconds", "speedup", "predicted_speedup", "noise", "error", "withdrawn", "finished_at", "detail"),
    "labels",
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def lines(session: Session, job_ids: Sequence[str]) -> Iterator[str]:
    """A row for each schedule tried, with a column `knob.NAME` for each knob."""
    tried = select(Trial.schedule).where(Trial.number.is_not(None))
    knobs = sorted(
        {name for key in job_ids for one in session.scalars(tried.where(Trial.job_id == key)) for name in one}
    )
    boards = history.boards(session)
    yield _row([*_COLUMNS, *(f"knob.{name}" for name in knobs)])
    for job in filter(None, (jobs.get(session, job_id) for job_id in job_ids)):
        tasks = {task.id: task for task in job.tasks}
        # One column holds them all: with a column for each key, the file would grow as jobs times jobs.
        labels = json.dumps(job.labels, ensure_ascii=False, sort_keys=True) if job.labels else None
        for trial in history.finished_trials(session, job.id):
            if trial.number is None:
                continue
            task, board, finished = tasks[trial.task_id], boards.get(trial.device_id), moment(trial.finished_at)
            place = (task.workload_hash, task.workload.kind, task.device_class, task.threads)
            times = (trial.seconds, trial.relative and 1 / trial.relative, trial.predicted, trial.noise, trial.error)
            yield _row(
                [
                    *(job.id, trial.id, trial.number, *place, board and board.name, board and board.timing),
                    *(trial.status, *times, trial.withdrawn, finished and finished.isoformat(), trial.detail),
                    labels,
                    *(trial.schedule.get(name) for name in knobs),
                ]
            )


def _row(values: Iterable[object]) -> str:
    buffer = io.StringIO()
    # Text is always quoted, so that a semicolon in it starts no cell where that is the separator.
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, values))
    return buffer.getvalue()


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    is_formula = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
