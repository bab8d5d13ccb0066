"""Trials."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from db.models import Task, Trial

HISTORY_LIMIT = 20_000


def page(session: Session, job_id: str, after: int | None, limit: int) -> Sequence[Trial]:
    """A job's finished search trials, in the order in which they finished."""
    query = select(Trial).where(Trial.job_id == job_id, Trial.number > (after or 0)).order_by(Trial.number)
    return session.scalars(query.limit(limit).options(selectinload(Trial.device))).all()


def history(session: Session, task: Task) -> list[Trial]:
    """What any job has tried or is trying for this workload, device class, thread count and generator, oldest first."""
    alike = select(Task.id).where(
        Task.workload_hash == task.workload_hash,
        Task.device_class == task.device_class,
        Task.threads == task.threads,
        Task.generator_version == task.generator_version,
    )
    query = select(Trial).where(Trial.task_id.in_(alike), Trial.role.in_(("search", "control")))
    return list(session.scalars(query.order_by(Trial.id.desc()).limit(HISTORY_LIMIT)))[::-1]
