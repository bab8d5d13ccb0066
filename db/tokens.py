"""Tokens. Only their SHA-256 is stored: with 256 random bits in each, a slow hash would add nothing."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence

from sqlalchemy import Connection, Row, bindparam, select
from sqlalchemy.orm import Session

from db.models import Token

_LIVE = select(Token.id, Token.name, Token.role).where(Token.digest == bindparam("digest"), Token.revoked_at.is_(None))
_ANY = select(Token.id).limit(1)


def new_secret() -> str:
    return f"rt_{secrets.token_hex(32)}"


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create(session: Session, name: str, role: str, created_by: str) -> tuple[Token, str]:
    secret = new_secret()
    token = Token(digest=digest_of(secret), name=name, role=role, created_by=created_by)
    session.add(token)
    session.flush()
    return token, secret


def live(connection: Connection, secret: str) -> Row[int, str, str] | None:
    """Its id, name and role."""
    return connection.execute(_LIVE, {"digest": digest_of(secret)}).first()


def any_made(connection: Connection) -> bool:
    return connection.scalar(_ANY) is not None


def page(session: Session, after: int | None, limit: int) -> Sequence[Token]:
    return session.scalars(select(Token).where(Token.id > (after or 0)).order_by(Token.id).limit(limit)).all()
