"""Queries for export and import."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Row, func, select
from sqlalchemy.orm import Session

from db.engine import in_parts
from db.jobs import LIVE
from db.models import Best, Device, Job, Task, Trial, Workload

_AT_ONCE = 2000

TrialKey = tuple[str, int | None, float | None]
"""A role, a number and a moment: what tells a job's trials apart in any service."""


def job_ids(session: Session, workload_hashes: Collection[str], job_id: str | None, live_too: bool) -> Sequence[str]:
    """In the order in which they ended, so that a job comes after any whose result it kept."""
    query = select(Job.id).order_by(func.coalesce(Job.finished_at, Job.created_at), Job.number)
    if workload_hashes:
        query = query.where(
            Job.workload_hash.in_(workload_hashes) | Job.tasks.any(Task.workload_hash.in_(workload_hashes))
        )
    if job_id:
        query = query.where(Job.id == job_id)
    return session.scalars(query if live_too else query.where(~LIVE)).all()


def any_has_gains(session: Session, job_ids: Collection[str]) -> bool:
    """Whether any of these jobs measured its winner's gains, or was to compare it with other libraries."""
    measured = select(Trial.job_id).where(Trial.gains.is_not(None))
    return not set(job_ids).isdisjoint(session.scalars(select(Job.id).where(Job.compare | Job.id.in_(measured))))


def any_has_labels(session: Session, job_ids: Collection[str]) -> bool:
    return not set(job_ids).isdisjoint(session.scalars(select(Job.id).where(Job.label_rows.any())))


def finished_trials(session: Session, job_id: str) -> Iterator[Row[Any]]:
    query = select(Trial.__table__).where(Trial.job_id == job_id, Trial.status != "pending").order_by(Trial.id)
    yield from session.connection().execute(query.execution_options(yield_per=_AT_ONCE))


def boards(session: Session) -> dict[int | None, Device]:
    return {board.id: board for board in session.scalars(select(Device))}


def boards_of(session: Session, job_id: str) -> Sequence[int | None]:
    query = select(Trial.device_id).where(Trial.job_id == job_id, Trial.device_id.is_not(None))
    return session.scalars(query.distinct().order_by(Trial.device_id)).all()


def standing_bests(session: Session, workload_hash: str) -> Sequence[Best]:
    query = select(Best).where(Best.workload_hash == workload_hash, ~Best.withdrawn)
    return session.scalars(query.order_by(Best.id)).all()


def workloads_of(job: Job) -> list[Workload]:
    """Its own and its kernels', in the order in which they are locked."""
    return sorted({job.workload, *(task.workload for task in job.tasks)}, key=lambda workload: workload.hash)


def results_of(session: Session, job: Job) -> dict[int, str | None]:
    """The job's trials that are or were a best or a job's result, and their baselines, each with its binary."""
    hashes = [workload.hash for workload in workloads_of(job)]
    tasks = select(Task.best_trial_id, Task.baseline_trial_id).where(Task.workload_hash.in_(hashes))
    bests = select(Best.trial_id, Best.baseline_trial_id).where(Best.workload_hash.in_(hashes))
    named = {trial_id for pair in session.execute(tasks.union(bests)) for trial_id in pair}
    query = select(Trial.id, Trial.job_id, Trial.bundle_digest)
    rows = (row for part in in_parts(list(named)) for row in session.execute(query.where(Trial.id.in_(part))))
    return {trial_id: digest for trial_id, job_id, digest in rows if job_id == job.id}


def trials_like(session: Session, task: Task, role: str, number: int | None) -> Sequence[Trial]:
    query = select(Trial).where(Trial.job_id == task.job_id, Trial.number == number, Trial.role == role)
    return [trial for trial in session.scalars(query) if trial.task_id == task.id]


def trial_keys(session: Session, job_id: str) -> Counter[TrialKey]:
    rows = session.execute(select(Trial.role, Trial.number, Trial.finished_at).where(Trial.job_id == job_id))
    return Counter((role, number, finished_at) for role, number, finished_at in rows)
