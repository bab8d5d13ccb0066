"""Finding jobs and workloads by words. Every word must match, in any case, and has no wildcards."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, SQLColumnExpression, Text, cast, func, or_, select
from sqlalchemy.orm import Session, contains_eager, selectinload

from db.jobs import linked
from db.models import Job, Task, Trial, Workload

_MOST_WORDS = 10


def jobs(session: Session, text: str, state: str | None, before: int | None, limit: int) -> Sequence[Job]:
    """Newest first."""
    query = select(Job).join(Job.workload).order_by(Job.number.desc()).limit(limit)
    for word in _words(text):
        on_class = Job.tasks.any(Task.device_class.icontains(word, autoescape=True))
        named = (column.icontains(word, autoescape=True) for column in (cast(Job.devices, Text), Job.submitted_by))
        query = query.where(or_(_describes(word), _starts(Job.id, word), *named, on_class))
    if before is not None:
        query = query.where(Job.number < before)
    if state:
        query = query.where(Job.state == state)
    results = selectinload(Job.tasks).selectinload(Task.best_trial).selectinload(Trial.device)
    return linked(session.scalars(query.options(contains_eager(Job.workload), results)).all())


def workloads(session: Session, text: str, offset: int, limit: int) -> Sequence[Workload]:
    """Newest first."""
    query = select(Workload).where(*map(_describes, _words(text))).order_by(Workload.created_at.desc(), Workload.hash)
    return session.scalars(query.offset(offset).limit(limit)).all()


def job_counts(session: Session, hashes: Collection[str]) -> dict[str, int]:
    query = select(Job.workload_hash, func.count()).where(Job.workload_hash.in_(hashes)).group_by(Job.workload_hash)
    return {row[0]: row[1] for row in session.execute(query)}


def _words(text: str) -> list[str]:
    return text.split()[:_MOST_WORDS]


def _describes(word: str) -> ColumnElement[bool]:
    return cast(Workload.operator, Text).icontains(word, autoescape=True) | _starts(Workload.hash, word)


def _starts(key: SQLColumnExpression[str], word: str) -> ColumnElement[bool]:
    """A word of under four letters, such as a size, would match too many ids by chance."""
    return func.substr(key, 1, max(len(word), 4)) == word.lower()
