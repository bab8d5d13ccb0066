"""Finding jobs and workloads by words or by short ids. Every word must match, in any case, and has no wildcards."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, Text, cast, false, func, or_, select, true, tuple_
from sqlalchemy.orm import Session, contains_eager

from db.bests import served_ids
from db.jobs import LabelFilter, having_labels, newest
from db.models import Best, Device, Job, Label, Task, Trial, Upload, Workload

SHORT_ID = 8
"""The characters of an id or a hash that pages show."""
_MOST_WORDS = 30
_SEPARATORS = ("·", "–", "/")
"""They stand between a row's parts, and are copied with them."""


def keys_starting(session: Session, key: SQLColumnExpression[str], start: str) -> Sequence[str]:
    """Up to two, which is enough to tell that `start` is ambiguous."""
    if len(start) < SHORT_ID:
        return []
    following = session.scalars(select(key).where(key >= start.lower()).order_by(key).limit(2))
    return [found for found in following if found.startswith(start.lower())]


def jobs(session: Session, text: str, state: str | None, before: int | None, limit: int) -> Sequence[Job]:
    """Newest first."""
    query = select(Job).join(Job.workload).options(contains_eager(Job.workload))
    for word in _words(text):
        on_class = Job.tasks.any(_has(Task.device_class, word))
        named = _has(cast(Job.devices, Text), json.dumps(word)[1:-1]) | _has(Job.submitted_by, word)
        own = _starts(Job.id, word) | (Job.state == word.lower())
        labelled = Job.label_rows.any(_has(Label.key + "=" + Label.value, word))
        query = query.where(or_(_describes(word), own, named, labelled, on_class, _ran_on(session, word)))
    return newest(session, query, before, limit, state)


def workloads(
    session: Session,
    limit: int,
    *,
    text: str = "",
    kind: str | None = None,
    labels: LabelFilter = (),
    before: Workload | None = None,
    offset: int = 0,
    kernels: bool = True,
) -> Sequence[Workload]:
    """Newest first. With `labels`, those of which one job has them all.

    Without `kernels`, those that have only been tuned as part of a model are left out.
    """
    query = select(Workload).order_by(Workload.created_at.desc(), Workload.hash.desc())
    if before:
        query = query.where(tuple_(Workload.created_at, Workload.hash) < (before.created_at, before.hash))
    if not kernels:
        has_job = select(Job.id).where(Job.workload_hash == Workload.hash).exists()
        query = query.where(has_job | ~select(Task.id).where(Task.workload_hash == Workload.hash).exists())
    if kind:
        query = query.where(Workload.kind == kind)
    if labels:
        query = query.where(Workload.hash.in_(select(Job.workload_hash).where(*having_labels(labels))))
    for word in _words(text):
        standing = Best.pinned if word.lower() == "pinned" else false()
        served = select(Best.workload_hash).where(
            Best.id.in_(served_ids(true())), _has(Best.device_class, word) | standing
        )
        tuned = select(Job.workload_hash).where(_ran_on(session, word))
        query = query.where(or_(_describes(word), Workload.hash.in_(served), Workload.hash.in_(tuned)))
    return session.scalars(query.offset(offset).limit(limit)).all()


def job_counts(session: Session, hashes: Collection[str]) -> dict[str, int]:
    query = select(Job.workload_hash, func.count()).where(Job.workload_hash.in_(hashes)).group_by(Job.workload_hash)
    return {row[0]: row[1] for row in session.execute(query)}


def model_names(session: Session, found: Iterable[Workload]) -> dict[str, str]:
    """By the workload's hash, for those of models that are here."""
    digests = {one.hash: one.upload_digest for one in found if one.upload_digest}
    if not digests:
        return {}
    rows = session.execute(select(Upload.digest, Upload.name).where(Upload.digest.in_(digests.values())))
    names = {row.digest: row.name for row in rows}
    return {key: names[digest] for key, digest in digests.items() if digest in names}


def _words(text: str) -> list[str]:
    return [word for word in text.split() if word not in _SEPARATORS][:_MOST_WORDS]


def _has(column: SQLColumnExpression[Any], word: str) -> ColumnElement[bool]:
    return column.icontains(word, autoescape=True)


def _describes(word: str) -> ColumnElement[bool]:
    spellings = {json.dumps(word)[1:-1]}
    with suppress(ValueError):
        spellings.add(repr(float(word)))  # A page shows 1e-06 as 0.000001.
    in_operator = (_has(cast(Workload.operator, Text), one) for one in sorted(spellings))
    of_model = Workload.operator["digest"].as_string().in_(select(Upload.digest).where(_has(Upload.name, word)))
    return or_(*in_operator, of_model, _starts(Workload.hash, word))


def _ran_on(session: Session, word: str) -> ColumnElement[bool]:
    """Whether a board with the word in its name ran any of the job's trials."""
    boards = session.scalars(select(Device.id).where(_has(Device.name, word))).all()
    return Job.id.in_(select(Trial.job_id).where(Trial.device_id.in_(boards))) if boards else false()


def _starts(key: SQLColumnExpression[str], word: str) -> ColumnElement[bool]:
    """A word of under four letters, such as a size, would match too many ids by chance."""
    return func.substr(key, 1, max(len(word), 4)) == word.lower()
