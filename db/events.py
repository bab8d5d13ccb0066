"""Jobs' events, and the one order in which all jobs' changes of state are committed.

A change of state gets its `position` as its transaction's last act, under a lock that is held until the commit. So
whoever sees a position sees every lower one, which a sequence would not ensure: its numbers can commit in any order.
The holder of that lock waits for no other, so it cannot be part of a deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, event, func, select
from sqlalchemy.orm import Session, selectinload

from db import clock
from db.jobs import LIVE, LabelFilter, having_labels
from db.models import Event, Job

_POSITIONS_LOCK = int.from_bytes(b"events")
_LATEST = select(func.max(Event.position))


def add(session: Session, job: Job, kind: str, data: dict[str, Any]) -> Event:
    """It needs the job's lock."""
    job.event_count += 1
    added = Event(job_id=job.id, number=job.event_count, kind=kind, data=data, created_at=clock.now(session))
    session.add(added)
    return added


def add_change(session: Session, job: Job) -> None:
    """Record the state that the job is now in."""
    change = add(session, job, "state", {"state": job.state, "trials_done": job.trials_done, "error": job.error})
    if "changes" not in session.info:
        event.listen(session, "before_commit", _give_positions, once=True)
    session.info.setdefault("changes", []).append(change)


def _give_positions(session: Session) -> None:
    session.flush()  # Whatever may wait for another lock comes first.
    if session.get_bind().dialect.name == "postgresql":  # SQLite has one writer at a time.
        session.execute(select(func.pg_advisory_xact_lock(_POSITIONS_LOCK)))
    for position, change in enumerate(session.info.pop("changes"), latest_position(session.connection()) + 1):
        change.position = position


def latest_position(connection: Connection) -> int:
    return connection.scalar(_LATEST) or 0


def changes_after(session: Session, position: int, labels: LabelFilter, limit: int) -> Sequence[Row[Event, Job]]:
    query = select(Event, Job).join(Job, Job.id == Event.job_id).options(selectinload(Job.label_rows))
    query = query.where(Event.position > position, *having_labels(labels))
    return session.execute(query.order_by(Event.position).limit(limit)).all()


def live_counts(connection: Connection, job_ids: Sequence[str]) -> dict[str, int]:
    """How many events there are of those jobs that have not ended."""
    query = select(Job.id, Job.event_count).where(Job.id.in_(job_ids), LIVE)
    return {row.id: row.event_count for row in connection.execute(query)}


def of_job_after(session: Session, job_id: str, number: int, limit: int) -> Sequence[Event]:
    query = select(Event).where(Event.job_id == job_id, Event.number > number)
    return session.scalars(query.order_by(Event.number).limit(limit)).all()
