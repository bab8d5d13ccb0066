"""Questions about many trials at once. Each reads only the columns that it needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Literal

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, joinedload

from db.models import Device, Job, Json, Task, Trial

Order = Literal["fastest", "newest", "failed"]

_LOADED = select(Trial).options(joinedload(Trial.device), joinedload(Trial.task))
_FAILED = Trial.status.not_in(("ok", "pending"))


def _timed(task: Task) -> ColumnElement[bool]:
    return (Trial.task_id == task.id) & Trial.number.is_not(None) & Trial.relative.is_not(None) & ~Trial.withdrawn


def timed(session: Session, task: Task) -> list[tuple[Any, ...]]:
    """Each timed search trial's id, number, time of finishing, relative time, prediction and board, in any order."""
    columns = (Trial.id, Trial.number, Trial.finished_at, Trial.relative, Trial.predicted, Trial.device_id)
    return [tuple(row) for row in session.connection().execute(select(*columns).where(_timed(task))).all()]


def schedules(session: Session, trial_ids: Collection[int]) -> list[tuple[Json, float]]:
    """Each with its relative time."""
    rows = session.execute(select(Trial.schedule, Trial.relative).where(Trial.id.in_(trial_ids)).order_by(Trial.id))
    return [(schedule, relative) for schedule, relative in rows if relative]


def default_schedule(session: Session, task: Task) -> Json | None:
    """That of its first trial whose time is the control's own."""
    query = select(Trial.schedule).where(Trial.job_id == task.job_id, Trial.task_id == task.id, Trial.relative == 1)
    return session.scalars(query.order_by(Trial.id).limit(1)).first()


def timings(session: Session, device_ids: Collection[int]) -> Sequence[str]:
    return session.scalars(select(Device.timing).where(Device.id.in_(device_ids)).distinct()).all()


def failures(session: Session, task: Task, shown: int) -> list[tuple[str, int, Sequence[Trial]]]:
    """Each reason, commonest first, with its count and its latest trials."""
    by_status: dict[str, list[int]] = {}
    query = select(Trial.status, Trial.id).where(Trial.task_id == task.id, _FAILED).order_by(Trial.id.desc())
    for status, trial_id in session.execute(query):
        by_status.setdefault(status, []).append(trial_id)
    ranked = sorted(by_status.items(), key=lambda pair: -len(pair[1]))
    return [(status, len(ids), with_ids(session, ids[:shown])) for status, ids in ranked]


def with_ids(session: Session, trial_ids: Collection[int]) -> Sequence[Trial]:
    """Newest first."""
    return session.scalars(_LOADED.where(Trial.id.in_(trial_ids)).order_by(Trial.id.desc())).all()


def finalists(session: Session, job_id: str) -> Sequence[Trial]:
    uncounted = _LOADED.where(Trial.job_id == job_id, Trial.number.is_(None), Trial.status != "pending")
    own = uncounted.where(Trial.task.has(Task.job.has(Job.workload_hash == Task.workload_hash)))
    return session.scalars(own.where(Trial.role.in_(("finalist", "rival"))).order_by(Trial.id)).all()


def final_round(session: Session, task: Task) -> Sequence[Trial]:
    """Newest first."""
    query = _LOADED.where(Trial.job_id == task.job_id, Trial.number.is_(None), Trial.task_id == task.id)
    return session.scalars(query.where(Trial.role.in_(("finalist", "rival"))).order_by(Trial.id.desc())).all()


def ranked(session: Session, task: Task, order: Order, offset: int, limit: int) -> tuple[int, list[Trial]]:
    """How many search trials the order lists, and a page of them."""
    counted = (Trial.task_id == task.id) & Trial.number.is_not(None)
    condition = {"fastest": _timed(task), "newest": counted, "failed": counted & _FAILED}[order]
    keys: list[Any] = [Trial.relative, Trial.id] if order == "fastest" else [Trial.number.desc()]
    ids = list(session.scalars(select(Trial.id).where(condition).order_by(*keys).offset(offset).limit(limit)))
    total = session.execute(select(func.count()).where(condition)).scalar_one()
    return total, sorted(with_ids(session, ids), key=lambda trial: ids.index(trial.id))


def results_of(session: Session, workload_hash: str, limit: int) -> list[int]:
    """The ids of the results of the workload's latest tasks."""
    query = select(Task.best_trial_id).where(Task.workload_hash == workload_hash, Task.best_trial_id.is_not(None))
    return [found for found in session.scalars(query.order_by(Task.id.desc()).limit(limit)) if found]
