"""Rounds, as a queue."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.clock import Now
from db.models import Device, Job, Round, Task


def next_for(session: Session, device: Device) -> Round | None:
    """By priority, then longest waiting: a job's next round joins the back of the queue, so jobs take turns."""
    query = (
        select(Round)
        .join(Round.task)
        .join(Task.job)
        .where(Round.state == "queued", Round.device_class == device.device_class, Task.threads <= device.cpus)
        .where(Task.device_id.is_(None) | (Task.device_id == device.id))
    )
    return session.scalar(query.order_by(Job.priority.desc(), Round.queued_at, Round.id).limit(1))


def open_of(session: Session, task: Task) -> Sequence[Round]:
    return session.scalars(select(Round).where(Round.task_id == task.id, Round.state.in_(("queued", "leased")))).all()


def lapsed(session: Session) -> Sequence[Round]:
    return session.scalars(select(Round).where(Round.state == "leased", Round.lease_expires_at < Now())).all()


def unclaimed(session: Session, patience: float) -> Sequence[Round]:
    return session.scalars(select(Round).where(Round.state == "queued", Round.woken_at < Now() - patience)).all()
