"""Alembic migrations. A revision is the four digits that start its file's name."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect, text

from db.engine import Database
from ragtune.errors import RagtuneError

if TYPE_CHECKING:
    from alembic.config import Config

_FOLDER = Path(__file__).parent
_ADVISORY_LOCK = int.from_bytes(b"ragtune")


def revisions() -> list[str]:
    return sorted(path.name[:4] for path in _FOLDER.glob("versions/[0-9]*.py"))


def upgrade(database: Database) -> None:
    """Bring the tables up to date. Any number of processes may do so at once."""
    with _file_lock(database), database.writer.begin() as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})
        current = None
        if inspect(connection).has_table("alembic_version"):
            current = connection.scalar(text("SELECT version_num FROM alembic_version"))
        if current is not None and current not in revisions():
            raise RagtuneError(f"the database is at revision {current}, from a later release: upgrade ragtune")
        if current != revisions()[-1]:
            from alembic import command  # Slow to import, and most starts do not need it.

            command.upgrade(alembic_config(connection), "head")


def alembic_config(connection: Connection) -> Config:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    return config


@contextmanager
def _file_lock(database: Database) -> Iterator[None]:
    """SQLite's first connection switches the file to WAL, which does not wait for another that does the same."""
    if database.engine.dialect.name != "sqlite":
        yield
        return
    with open(f"{database.engine.url.database}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
