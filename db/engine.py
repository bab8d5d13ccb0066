"""Connections and transactions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session

from db.models import Base
from ragtune.errors import InputError

_BUSY_MILLISECONDS = 30_000


class Database:
    def __init__(self, url: Any) -> None:
        try:
            self.engine = create_engine(url, pool_pre_ping=not str(url).startswith("sqlite"), max_overflow=40)
        except (ArgumentError, ImportError, TypeError, ValueError) as error:
            raise InputError(f"RAGTUNE_DATABASE_URL cannot be used: {error}") from None
        if self.engine.dialect.name == "sqlite":
            _set_up_sqlite(self.engine)
        self.writer = self.engine.execution_options(writes=True)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that commits when the block ends well."""
        with Session(self.writer, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        self.engine.dispose()


def insert_if_absent(session: Session, table: type[Base], **values: Any) -> bool:
    """Return False if a row with one of its unique keys is there, even from a transaction running beside this one."""
    insert = sqlite.insert(table) if session.get_bind().dialect.name == "sqlite" else postgresql.insert(table)
    statement = insert.values(**values).on_conflict_do_nothing().returning(*table.__table__.primary_key)
    return session.execute(statement).first() is not None


def _set_up_sqlite(engine: Engine) -> None:
    @event.listens_for(engine, "connect")
    def connect(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # Else the driver begins only at the first write, and updates get lost.
        for pragma in (
            f"busy_timeout={_BUSY_MILLISECONDS}",
            "journal_mode=WAL",
            "synchronous=NORMAL",
            "foreign_keys=1",
        ):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # SQLite has no row locks: a writer takes the one lock before it reads.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
