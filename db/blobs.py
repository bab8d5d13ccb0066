"""Binaries, stored once by their SHA-256."""

from __future__ import annotations

import hashlib

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.engine import insert_if_absent
from db.models import Blob


def put(session: Session, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()
    insert_if_absent(session, Blob, digest=digest, size=len(data), data=data)
    return digest


def get(session: Session, digest: str | None) -> bytes:
    return session.execute(select(Blob.data).where(Blob.digest == digest)).scalar_one()


def has(session: Session, digest: str) -> bool:
    return session.scalar(select(Blob.size).where(Blob.digest == digest)) is not None
