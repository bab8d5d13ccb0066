"""Connections and transactions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Executable, create_engine, event, exc, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from db.models import Base
from ragtune.errors import InputError

Found = TypeVar("Found")

AWAY = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError)
"""The database is down or overloaded, or chose this transaction to end a deadlock. Trying again may work."""

_BUSY_MILLISECONDS = 30_000
_KEYS_AT_ONCE = 2000
_POSTGRESQL_OPTIONS = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "20000"}
_ADVICE = {
    ("SQLITE_FULL", "53100"): "the database's disk is full: free some space",
    ("SQLITE_IOERR",): "the database's disk is full or failing: free some space, or check the disk",
    ("SQLITE_CANTOPEN", "SQLITE_READONLY"): "check the free space and the permissions of the database's folder",
    ("SQLITE_NOTADB", "SQLITE_CORRUPT"): "the database is damaged: restore a copy, or move it away to start afresh",
}
"""By the start of SQLite's name for an error, or by PostgreSQL's code."""


class Database:
    def __init__(self, url: Any) -> None:
        try:
            address = make_url(url)
            if address.get_backend_name() == "sqlite":
                self.engine = self._glancer = _sqlite(address)
                self.writer: Engine = self.engine.execution_options(writes=True)
            elif address.get_backend_name() in ("postgresql", "postgres"):
                # A reader sees one moment, as on SQLite. A writer sees what was committed before it got its lock.
                self.engine = _postgresql(address, "REPEATABLE READ")
                self.writer = _postgresql(address, "READ COMMITTED")
                self._glancer = _postgresql(address, "AUTOCOMMIT", size=2, ping=False)
                event.listen(self.writer, "connect", _limit_idle_locks)
            else:
                raise ValueError("it must start with postgresql:// or sqlite://")
        except (exc.ArgumentError, ImportError, TypeError, ValueError) as error:
            raise InputError(f"RAGTUNE_DATABASE_URL cannot be used: {error}") from None

    def glance(self, query: Callable[[Connection], Found]) -> Found:
        """Run a query or two that need no transaction. On PostgreSQL that saves three round trips of four."""
        try:
            with self._glancer.connect() as connection:
                return query(connection)
        except exc.DBAPIError as error:
            if not error.connection_invalidated:
                raise
        with self._glancer.connect() as connection:  # The server had closed that one.
            return query(connection)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session
            # Nothing is saved. A rollback would do as well, but it makes psycopg forget its prepared statements.
            session.expunge_all()
            session.commit()

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that commits when the block ends well."""
        with Session(self.writer, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        for engine in (self.engine, self.writer, self._glancer):
            engine.dispose()


def advice_on(error: Exception) -> str | None:
    """What to do about a fault that waiting will not mend."""
    cause = getattr(error, "orig", None)
    code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None) or ""
    return next((advice for codes, advice in _ADVICE.items() if code.startswith(codes)), None)


def in_parts(keys: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For `IN`, since a statement takes only so many parameters."""
    return (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))


def insert_if_absent(session: Session, table: type[Base], **values: Any) -> bool:
    """Return False if a row with one of its unique keys is there, even from a transaction running beside this one."""
    if session.autoflush:
        session.flush()
    return session.connection().execute(_insert(session.get_bind().dialect.name, table), values).first() is not None


@functools.cache
def _insert(dialect: str, table: type[Base]) -> Executable:
    insert = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    return insert.on_conflict_do_nothing().returning(*table.__table__.primary_key)


def _postgresql(url: URL, isolation: str, size: int = 8, ping: bool = True) -> Engine:
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_OPTIONS, **url.query})
    return create_engine(url, isolation_level=isolation, pool_pre_ping=ping, pool_size=size, max_overflow=0)


def _limit_idle_locks(connection: Any, _: Any) -> None:
    """A process that froze or lost its network must not hold a job's lock for ever."""
    connection.execute("SET idle_in_transaction_session_timeout = '60s'")
    connection.commit()


def _sqlite(url: URL) -> Engine:
    engine = create_engine(url, max_overflow=40)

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

    return engine
