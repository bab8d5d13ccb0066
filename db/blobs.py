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
    digest = hashlib.sha256(data).hexdigest()
    insert_if_absent(session, Blob, digest=digest, size=len(data), data=data)
    return digest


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
