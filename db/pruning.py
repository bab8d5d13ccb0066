"""Finding and deleting old trials, and the binaries that nothing names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import Column, ColumnElement, delete, exists, select, update
from sqlalchemy.orm import Session

from db.engine import in_parts
from db.jobs import LIVE
from db.models import Base, Blob, Build, ControlTiming, Event, Job, Round, Task, Trial, Workload


def ended_before(session: Session, moment: float) -> Sequence[str]:
    return session.scalars(select(Job.id).where(~LIVE, Job.finished_at < moment).order_by(Job.number)).all()


def is_being_tuned(session: Session, operator_hashes: Collection[str]) -> bool:
    alike = Workload.operator_hash.in_(operator_hashes)
    query = select(Job.number).where(LIVE, Job.workload.has(alike) | Job.tasks.any(Task.workload.has(alike)))
    return session.scalar(query.limit(1)) is not None


def any_round_is_leased(session: Session) -> bool:
    return session.scalar(select(Round.id).where(Round.state == "leased").limit(1)) is not None


def binaries_by_trial(session: Session, job: Job) -> dict[int, str | None]:
    return _pairs(session.execute(select(Trial.id, Trial.bundle_digest).where(Trial.job_id == job.id)))


def drop_trials(session: Session, job: Job, trial_ids: Sequence[int], only_binaries: bool) -> None:
    change = update(Trial).values(bundle_digest=None) if only_binaries else delete(Trial)
    for part in in_parts(trial_ids):
        session.connection().execute(change.where(Trial.id.in_(part)))
    if not only_binaries:
        session.execute(delete(Event).where(Event.job_id == job.id, Event.kind == "trial"))
        session.execute(delete(Round).where(Round.task_id.in_([task.id for task in job.tasks]), ~Round.trials.any()))


def references(session: Session, digests: Sequence[str]) -> tuple[Counter[str], dict[str, int]]:
    """How many rows name each binary, and its size."""
    counts: Counter[str] = Counter()
    sizes: dict[str, int] = {}
    for part in in_parts(digests):
        for column in _referring_columns():
            counts.update(session.scalars(select(column).where(column.in_(part))))
        sizes |= _pairs(session.execute(select(Blob.digest, Blob.size).where(Blob.digest.in_(part))))
    return counts, sizes


def unused_binaries(session: Session, before: float) -> dict[str, int]:
    return _pairs(session.execute(select(Blob.digest, Blob.size).where(Blob.created_at < before, *_unused())))


def drop_unused_binaries(session: Session, digests: Sequence[str]) -> dict[str, int]:
    """Return the sizes of those that nothing named, and that no writer holds."""
    dropped: dict[str, int] = {}
    for part in in_parts(digests):
        free = select(Blob.digest).where(Blob.digest.in_(part), *_unused()).with_for_update(skip_locked=True)
        locked = session.scalars(free).all()
        # Only a statement that begins after the locks sees every row that names them.
        statement = delete(Blob).where(Blob.digest.in_(locked), *_unused()).returning(Blob.digest, Blob.size)
        gone = _pairs(session.connection().execute(statement))
        session.connection().execute(delete(Build).where(Build.digest.in_(gone)))
        dropped |= gone
    return dropped


def drop_control_timings(session: Session, before: float) -> None:
    """A board's first timings stay, since its drift is measured from them."""
    session.execute(delete(ControlTiming).where(ControlTiming.created_at < before, ControlTiming.drift.is_not(None)))


def _referring_columns() -> list[Column[str]]:
    keys = (key for table in Base.metadata.tables.values() for key in table.foreign_keys)
    return [key.parent for key in keys if key.column.table is Blob.__table__]


def _unused() -> list[ColumnElement[bool]]:
    return [
        ~exists().where(column == Blob.digest)
        if column.index
        else Blob.digest.not_in(select(column).where(column.is_not(None)))
        for column in _referring_columns()
    ]


def _pairs(rows: Iterable[Any]) -> dict[Any, Any]:
    return {row[0]: row[1] for row in rows}
