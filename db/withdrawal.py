"""Marking what came from a board that is no longer trusted."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import ColumnElement, exists, func, or_, select, update
from sqlalchemy.orm import Session, aliased

from db import bests
from db.engine import insert_if_absent
from db.models import Best, Build, Task, Trial

IMPORTED = 0
"""The builder of a binary that came in a history."""


def note_build(session: Session, digest: str, device_id: int) -> None:
    """A board that has attached again vouches for what it builds from then on."""
    if not insert_if_absent(session, Build, digest=digest, device_id=device_id):
        own = (Build.digest == digest) & (Build.device_id == device_id)
        session.connection().execute(update(Build).where(own, Build.withdrawn).values(withdrawn=False))


def mark_builds(session: Session, device_id: int) -> None:
    session.execute(update(Build).where(Build.device_id == device_id).values(withdrawn=True))


def _tainted(device_id: int) -> ColumnElement[bool]:
    """What the board timed or built, and finalists that reuse its binaries, unless another board built the same."""
    twin = aliased(Build)
    vouched = select(twin.digest).where(twin.digest == Build.digest, twin.device_id != device_id, ~twin.withdrawn)
    binaries = select(Build.digest).where(Build.device_id == device_id, ~vouched.exists())
    reused = Trial.builder_id.is_(None) & Trial.bundle_digest.in_(binaries)
    return ~Trial.withdrawn & or_(Trial.device_id == device_id, Trial.builder_id == device_id, reused)


def distrusted(session: Session, digests: Sequence[str]) -> bool:
    """Whether any of the binaries is known only from withdrawn trials. A pruned trial's build stands in for it."""
    is_left = exists().where(Trial.bundle_digest == Build.digest, Trial.builder_id == Build.device_id)
    trials = select(Trial.bundle_digest, Trial.withdrawn).where(Trial.bundle_digest.in_(digests))
    builds = select(Build.digest, Build.withdrawn).where(Build.digest.in_(digests), ~is_left)
    known = session.execute(trials.union(builds)).all()
    return bool({digest for digest, gone in known if gone} - {digest for digest, gone in known if not gone})


def tasks_touched(session: Session, device_id: int) -> Sequence[int]:
    return session.scalars(select(Trial.task_id).where(_tainted(device_id)).distinct().order_by(Trial.task_id)).all()


def mark(session: Session, device_id: int, task: Task) -> int:
    """Withdraw the task's share, and the bests that rest on it. Returns the number of trials. It needs the lock."""
    return mark_where(session, _tainted(device_id), task)


def mark_where(session: Session, tainted: ColumnElement[bool], task: Task) -> int:
    bests.lock(session, task.workload_hash)  # Else a pin that is being stored would be missed.
    statement = update(Trial).where(Trial.task_id == task.id, tainted).values(withdrawn=True)
    count = len(session.scalars(statement.returning(Trial.id)).all())
    gone = select(Trial.id).where(Trial.task_id == task.id, Trial.withdrawn)
    resting = Best.trial_id.in_(gone) | Best.baseline_trial_id.in_(gone)
    session.execute(update(Best).where(Best.workload_hash == task.workload_hash, resting).values(withdrawn=True))
    own = Trial.id.in_((task.best_trial_id, task.baseline_trial_id))
    if session.scalar(select(func.count()).where(own, Trial.withdrawn)):
        task.best_trial = None
    return count
