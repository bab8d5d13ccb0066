"""Trials."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session, selectinload

from db.models import Task, Trial

HISTORY_LIMIT = 20_000


def page(session: Session, job_id: str, after: int | None, limit: int) -> Sequence[Trial]:
    """A job's finished search trials, in the order in which they finished."""
    query = select(Trial).where(Trial.job_id == job_id, Trial.number > (after or 0)).order_by(Trial.number)
    return session.scalars(query.limit(limit).options(selectinload(Trial.device))).all()


def same_search(task: Task) -> ColumnElement[bool]:
    """The tasks, of any job, with this one's workload, device class, thread count and generator."""
    same_kernel = (Task.workload_hash == task.workload_hash) & (Task.generator_version == task.generator_version)
    return same_kernel & (Task.device_class == task.device_class) & (Task.threads == task.threads)


def history(session: Session, task: Task) -> Sequence[Any]:
    """What any job has tried or is trying in the same search, oldest first.

    The rows have the fields of `Trial` that a search needs. They load several times faster than whole ones.
    """
    alike = select(Task.id).where(same_search(task))
    outcome = Trial.status, Trial.detail, Trial.seconds, Trial.relative, Trial.noise, Trial.error
    query = select(Trial.task_id, Trial.schedule, Trial.bundle_digest, *outcome)
    query = query.where(Trial.task_id.in_(alike), Trial.role.in_(("search", "control")), ~Trial.withdrawn)
    return session.execute(query.order_by(Trial.id.desc()).limit(HISTORY_LIMIT)).all()[::-1]
