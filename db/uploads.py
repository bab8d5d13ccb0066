"""Uploaded models."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from db.engine import insert_if_absent
from db.jobs import LIVE
from db.models import Blob, Job, Piece, Task, Upload, Workload


def hold(session: Session, digest: str) -> None:
    """If the upload is here, no prune takes it before this transaction ends."""
    session.execute(select(Upload.digest).where(Upload.digest == digest).with_for_update(read=True, key_share=True))


def add_graphs(session: Session, digest: str, graphs: dict[str, Any], pieces: Collection[str]) -> None:
    """Of two for one variant, the first stays, unless the second has a later tokenizer."""
    upload = session.get_one(Upload, digest, with_for_update={"key_share": True}, populate_existing=True)
    stored = upload.graphs
    upload.graphs = stored | {name: one for name, one in graphs.items() if _replaces(one, stored.get(name))}
    add_pieces(session, digest, pieces)


def add_pieces(session: Session, digest: str, pieces: Collection[str]) -> None:
    for piece in pieces:
        insert_if_absent(session, Piece, upload_digest=digest, digest=piece)


def _replaces(graph: dict[str, Any], stored: dict[str, Any] | None) -> bool:
    return stored is None or graph["tokenizer_version"] > stored.get("tokenizer_version", 1)


def page(session: Session, offset: int, limit: int) -> Sequence[Upload]:
    """Newest first."""
    query = select(Upload).order_by(Upload.created_at.desc(), Upload.digest)
    return session.scalars(query.offset(offset).limit(limit)).all()


def has_piece(session: Session, upload_digest: str, digest: str) -> bool:
    return session.get(Piece, (upload_digest, digest)) is not None


def is_whole(session: Session, digest: str) -> bool:
    """Whether the upload is here with every piece."""
    lost = select(Piece.digest).where(Piece.upload_digest == digest, ~exists().where(Blob.digest == Piece.digest))
    return session.get(Upload, digest) is not None and session.scalar(lost.limit(1)) is None


def unused(session: Session, before: float) -> Sequence[str]:
    """Those that no running job needs, and from which no bundle is or was served."""
    has_a_result = Job.tasks.any((Task.workload_hash == Job.workload_hash) & Task.best_trial_id.is_not(None))
    named = Workload.operator["digest"].as_string()
    used = set(session.scalars(select(named).join(Job).where(named.is_not(None), LIVE | has_a_result)))
    old = session.scalars(select(Upload.digest).where(Upload.created_at < before))
    return [digest for digest in old if digest not in used]


def lock_unused(session: Session, digests: Collection[str], before: float) -> Sequence[str]:
    """Those of `digests` that no writer holds, and that are still unused once they are locked."""
    free = select(Upload.digest).where(Upload.digest.in_(digests)).with_for_update(skip_locked=True)
    locked = set(session.scalars(free))
    return [digest for digest in unused(session, before) if digest in locked]


def pieces_of(session: Session, digests: Collection[str]) -> Sequence[str]:
    return session.scalars(select(Piece.digest).where(Piece.upload_digest.in_(digests))).all()


def drop(session: Session, digests: Collection[str]) -> None:
    session.execute(delete(Piece).where(Piece.upload_digest.in_(digests)))
    session.execute(delete(Upload).where(Upload.digest.in_(digests)))
