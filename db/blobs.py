"""Binaries, stored once by their SHA-256."""

from __future__ import annotations

import hashlib

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.engine import insert_if_absent
from db.models import Blob
from ragtune.errors import RagtuneError


class MissingBlob(RagtuneError):
    """A row names a binary that the database has lost."""


def put(session: Session, data: bytes) -> str:
    """It is held, as by `hold`."""
    digest = hashlib.sha256(data).hexdigest()
    is_held = False
    while not is_held:  # A prune may take the row that the insert found.
        is_held = insert_if_absent(session, Blob, digest=digest, size=len(data), data=data) or hold(session, digest)
    return digest


def hold(session: Session, digest: str) -> bool:
    """Whether it is here. If so, no prune takes it before this transaction ends, and a new row may name it."""
    query = select(Blob.size).where(Blob.digest == digest).with_for_update(read=True, key_share=True)
    return session.scalar(query) is not None


def get(session: Session, digest: str | None) -> bytes:
    data = session.scalar(select(Blob.data).where(Blob.digest == digest))
    if data is None:
        raise MissingBlob(
            f"the stored binary {digest} is missing from the database: "
            "tune its workload again, upload its model again, or import a history that holds it"
        )
    return data


def has(session: Session, digest: str | None) -> bool:
    return session.scalar(select(Blob.size).where(Blob.digest == digest)) is not None
