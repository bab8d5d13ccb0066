"""The database's clock, in seconds since 1970. Every process reads this one, so their own clocks need not agree."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Double, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.functions import FunctionElement


class Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _on_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _on_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


def now(session: Session) -> float:
    """It is read once in a transaction, and again after each lock, which may have been waited for."""
    if session.info.get("now") is None:
        with session.no_autoflush:
            remember(session, session.execute(_READ).scalar_one())
    seconds: float = session.info["now"]
    return seconds


def remember(session: Session, seconds: float | None) -> None:
    session.info["now"] = seconds


_READ = select(Now())
