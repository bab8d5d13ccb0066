"""Marking what came from a board that is no longer trusted."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, or_, select, update
from sqlalchemy.orm import Session, aliased

from db.models import Best, Task, Trial


def _tainted(device_id: int) -> ColumnElement[bool]:
    """What the board timed or built, and finalists that reuse its binaries, unless another board built the same."""
    built, twin = aliased(Trial), aliased(Trial)
    vouched = select(twin.id).where(
        twin.bundle_digest == built.bundle_digest, twin.builder_id != device_id, ~twin.withdrawn
    )
    binaries = select(built.bundle_digest).where(built.builder_id == device_id, ~vouched.exists())
    reused = Trial.builder_id.is_(None) & Trial.bundle_digest.in_(binaries)
    return ~Trial.withdrawn & or_(Trial.device_id == device_id, Trial.builder_id == device_id, reused)


def tasks_touched(session: Session, device_id: int) -> Sequence[int]:
    return session.scalars(select(Trial.task_id).where(_tainted(device_id)).distinct().order_by(Trial.task_id)).all()


def mark(session: Session, device_id: int, task: Task) -> int:
    """Withdraw the task's share, and the bests that rest on it. Returns the number of trials. It needs the lock."""
    return mark_where(session, _tainted(device_id), task)


def mark_where(session: Session, tainted: ColumnElement[bool], task: Task) -> int:
    statement = update(Trial).where(Trial.task_id == task.id, tainted).values(withdrawn=True)
    count = len(session.scalars(statement.returning(Trial.id)).all())
    gone = select(Trial.id).where(Trial.task_id == task.id, Trial.withdrawn)
    resting = Best.trial_id.in_(gone) | Best.baseline_trial_id.in_(gone)
    session.execute(update(Best).where(Best.workload_hash == task.workload_hash, resting).values(withdrawn=True))
    own = Trial.id.in_((task.best_trial_id, task.baseline_trial_id))
    if session.scalar(select(func.count()).where(own, Trial.withdrawn)):
        task.best_trial = None
    return count
