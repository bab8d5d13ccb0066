"""Timing the built schedules. It can stop at any moment and go on later.

A sweep visits schedules in a new order, a few at a time, each loaded afresh and timed in turns with the default.
The first sweeps take every schedule, and later ones the leaders, whose order decides every regret.
"""

from __future__ import annotations

import functools
import json
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.jobs import arguments_of, calls_of
from benchmarks.replay.binaries import path_of
from benchmarks.replay.subjects import SUBJECTS, Subject
from measure import cores
from measure.plan import plan_for
from measure.timing import Effort, time_in_turns
from tuner.backends import get_backend
from tuner.ops import program_of

SWEEPS = (*[200] * 2, *[100] * 2, *[40] * 4, *[16] * 8)
"""How many of the fastest so far each one takes."""
_GROUP = 8
_VISIT = Effort(seconds=0.08, fewest_passes=3)
"""For a group."""

Visits = dict[str, list[float] | str]
"""By the name of a schedule's binary: its time over the default's at each visit, or how it failed."""


def _file_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.{get_backend('cpu').generator_version}.json"


def visits_of(folder: Path, name: str) -> Visits:
    path = _file_of(folder, name)
    return json.loads(path.read_text()) if path.exists() else {}


def time_all(folder: Path, deadline: float, names: Sequence[str] = tuple(SUBJECTS)) -> bool:
    """Whether every sweep is done. `deadline` is by `time.monotonic`."""
    sweepers = {name: _Sweeper(folder, name, SUBJECTS[name]) for name in names}
    return all(each.sweep(number, deadline) for number in range(len(SWEEPS)) for each in sweepers.values())


class _Sweeper:
    def __init__(self, folder: Path, name: str, subject: Subject) -> None:
        self._file, self._subject, self._visits = _file_of(folder, name), subject, visits_of(folder, name)
        self._default, *self._others = (path_of(folder, subject, schedule) for schedule in subject.schedules())
        self._program = program_of(subject.workload.operator)

    def sweep(self, number: int, deadline: float) -> bool:
        done = f"sweep {number}"
        if done in self._visits:
            return True
        times = {path: self._visits.setdefault(path.stem, []) for path in self._others}
        alive = {path: each for path, each in times.items() if isinstance(each, list)}
        ranked = sorted(alive, key=lambda path: statistics.median(alive[path][:number] or [0]))
        due = [path for path in ranked[: SWEEPS[number]] if len(alive[path]) <= number]
        random.Random(number).shuffle(due)
        with cores.reserve(self._subject.threads):
            while due and time.monotonic() < deadline:
                self._visit(due[:_GROUP])
                del due[:_GROUP]
        self._visits |= {} if due else {done: "done"}
        self._file.write_text(json.dumps(self._visits))
        return not due

    @functools.cached_property
    def _batches(self) -> list[dict[str, np.ndarray]]:
        """Two of those that a trial times, or more of tiny ones."""
        planned = plan_for(self._subject.workload, False, 1 << 32).batches
        return arguments_of(self._subject.workload, [each for _, each in planned[: max(2, 8 // planned[0][0])]])

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        return np.array(self._calls(self._default)[0](), np.float32)

    def _calls(self, path: Path) -> list[Callable[[], np.ndarray]]:
        return calls_of(path, self._batches, self._subject.threads)

    def _is_right(self, call: Callable[[], np.ndarray]) -> bool:
        expected = self._expected
        self._batches[0]["out"][...] = np.nan
        return bool(np.abs(call() - expected).max() <= 2 * self._program.tolerance * np.abs(expected).max())

    def _visit(self, paths: Sequence[Path]) -> None:
        calls = {self._default: self._calls(self._default)}
        for path in paths:
            if not path.stat().st_size:
                self._visits[path.stem] = "build_error"
                continue
            calls[path] = self._calls(path)
            if not self._visits[path.stem] and not self._is_right(calls[path][0]):
                self._visits[path.stem] = "wrong_result"
                del calls[path]
        before_turn = (lambda _: cores.settle()) if self._subject.threads > 1 else (lambda _: None)
        default, *others = time_in_turns(list(calls.values()), _VISIT, before_turn)
        for path, timing in zip(list(calls)[1:], others, strict=True):
            self._visits[path.stem].append(round(timing.relative, 4))
        self._visits.setdefault("seconds", []).append(default.seconds)
