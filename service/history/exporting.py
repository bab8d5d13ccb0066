"""History as JSON lines."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy.orm import Session

from db import blobs, history, jobs, kernels
from db.models import Job, Task
from ragtune.version import VERSION as RELEASE
from service.history import records


def lines(session: Session, job_ids: Sequence[str]) -> Iterator[str]:
    yield _line({"format": records.FORMAT, "version": _oldest_version(session, job_ids), "release": RELEASE})
    count = 0
    for fields in _Exporter(session).records(job_ids):
        count += 1
        yield _line(fields)
    yield _line({"type": "end", "records": count})


def _oldest_version(session: Session, job_ids: Sequence[str]) -> int:
    """Version 2 added models, but a release that reads no later one does not know today's assemblies."""
    if history.any_has_labels(session, job_ids):
        return 4
    return 3 if history.any_has_gains(session, job_ids) or kernels.any_is_a_model(session, job_ids) else 1


def _line(fields: dict[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False) + "\n"


def _copy(row: object, record: type[BaseModel], **given: Any) -> dict[str, Any]:
    """The record's fields: those given, and the rest from the row's columns of the same names. Nulls are left out."""
    fields = {}
    for name, field in record.model_fields.items():
        if name in given:
            value = given[name]
        elif name == "type":
            value = field.default
        else:
            value = getattr(row, name)
        if value is not None and not (isinstance(value, float) and not math.isfinite(value)):
            fields[name] = value
    return fields


class _Exporter:
    """It remembers what it has written, so that each thing is written once, before whatever names it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._boards = history.boards(session)
        self._written_boards: set[int | None] = set()
        self._workloads: dict[str, None] = {}
        self._binaries: set[str] = set()
        self._results: set[int] = set()

    def records(self, job_ids: Sequence[str]) -> Iterator[dict[str, Any]]:
        for job_id in job_ids:
            if job := jobs.get(self._session, job_id):
                yield from self._job(job)
        for workload_hash in self._workloads:
            for best in history.standing_bests(self._session, workload_hash):
                if {best.trial_id, best.baseline_trial_id} <= self._results:
                    yield _copy(best, records.BestRecord)

    def _job(self, job: Job) -> Iterator[dict[str, Any]]:
        for workload in history.workloads_of(job):
            if workload.hash not in self._workloads:
                self._workloads[workload.hash] = None
                yield _copy(workload, records.WorkloadRecord)
        for board_id in history.boards_of(self._session, job.id):
            if board_id not in self._written_boards:
                self._written_boards.add(board_id)
                yield _copy(self._boards[board_id], records.DeviceRecord)
        results = {trial_id: digest for trial_id, digest in history.results_of(self._session, job).items() if digest}
        self._results |= results.keys()
        for digest in (*results.values(), *(task.control_digest for task in job.tasks)):
            if digest and digest not in self._binaries:
                self._binaries.add(digest)
                content = base64.b64encode(blobs.get(self._session, digest)).decode()
                yield {"type": "binary", "digest": digest, "base64": content}
        newer = {"compare": job.compare or None, "labels": job.labels or None}  # Older versions have neither.
        yield _copy(job, records.JobRecord, **newer, tasks=[self._task(task) for task in job.tasks])
        places = {task.id: at for at, task in enumerate(job.tasks)}
        for trial in history.finished_trials(self._session, job.id):
            board = self._boards.get(trial.device_id)
            digest = trial.bundle_digest if trial.bundle_digest in self._binaries else None
            named = {"task": places[trial.task_id], "device": board and board.name, "bundle_digest": digest}
            yield _copy(trial, records.TrialRecord, **named)

    def _task(self, task: Task) -> dict[str, Any]:
        """A cancelled task may keep another job's trial as its result, and that job may not be in this export."""
        names = ("best_trial_id", "baseline_trial_id")
        absent = {name: None for name in names if getattr(task, name) not in self._results}
        part = None if task in task.job.own_tasks else _copy(task, records.KernelRecord)
        return _copy(task, records.TaskRecord, part=part, **absent)
