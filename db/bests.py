"""The best schedules that are served."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, joinedload

from db import workloads
from db.models import Best, Task, Trial, Workload

_NEIGHBOURS_LIMIT = 500
"""The most recently tuned, among which the nearest is looked for."""


def add(session: Session, task: Task, trial: Trial, reason: str) -> None:
    session.add(
        Best(
            workload_hash=task.workload_hash,
            operator_hash=task.workload.operator_hash,
            device_class=task.device_class,
            threads=task.threads,
            generator_version=task.generator_version,
            trial=trial,
            baseline_trial_id=task.baseline_trial_id,
            reason=reason,
        )
    )


def of_workload(session: Session, workload_hash: str) -> Sequence[Best]:
    """One for each device class and thread count."""
    return _current(session, Best.workload_hash == workload_hash)


def incumbent(session: Session, task: Task) -> Best | None:
    """The best that this task's result must beat. One from another generator is no rival."""
    key = (task.device_class, task.threads, task.generator_version)
    bests = of_workload(session, task.workload_hash)
    return next((best for best in bests if (best.device_class, best.threads, best.generator_version) == key), None)


def nearest(session: Session, workload: Workload, device_class: str | None = None) -> list[Best]:
    """The bests of the workload's operator, by the distance of their shapes from its own."""
    condition = Best.operator_hash == workload.operator_hash
    if device_class:
        condition &= Best.device_class == device_class
    bests = _current(session, condition, _NEIGHBOURS_LIMIT)
    return sorted(bests, key=lambda best: workloads.distance(workload, best.workload))


def _current(session: Session, condition: ColumnElement[bool], limit: int | None = None) -> Sequence[Best]:
    latest = select(func.max(Best.id)).where(condition).group_by(Best.workload_hash, Best.device_class, Best.threads)
    query = select(Best).where(Best.id.in_(latest)).order_by(Best.id.desc()).limit(limit)
    return session.scalars(query.options(joinedload(Best.workload))).all()
