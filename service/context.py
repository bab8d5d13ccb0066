"""What every process of the service holds: the settings, the database and the broker."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from sqlalchemy import URL
from sqlalchemy.orm import Session

from db.clock import now
from db.engine import Database
from db.models import Round, Task
from service.settings import Settings
from wire import broker

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        url = settings.database_url or URL.create("sqlite", database=str(settings.folder() / "ragtune.db"))
        self.database = Database(url)
        self.broker_url = settings.broker_url or broker.folder_url(settings.folder("broker"))
        self.own_tokens: dict[str, str] = {}
        """Roles by digest, for the command and the board that this process started. They are never stored."""
        self._celery = broker.make_app(self.broker_url)

    def read(self) -> AbstractContextManager[Session]:
        return self.database.read()

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. The consumers that it wakes hear only after it has committed."""
        with self.database.write() as session:
            yield session
        for queue, task, arguments in session.info.pop("messages", ()):
            try:
                self._celery.send_task(task, arguments, queue=queue)
            except Exception as error:
                log.warning("could not wake %s, so the reaper will: %s", queue, error)

    def close(self) -> None:
        self._celery.close()
        self.database.close()


def request_step(session: Session, task: Task) -> None:
    task.step_due_at = now(session)
    task.step_requests += 1
    session.info.setdefault("messages", []).append((broker.SEARCH_QUEUE, broker.STEP_TASK, [task.id]))


def wake_board(session: Session, device_class: str) -> None:
    session.info.setdefault("messages", []).append((broker.board_queue(device_class), broker.WORK_TASK, []))


def queue_round(session: Session, round_: Round) -> None:
    round_.state, round_.lease_expires_at, round_.woken_at = "queued", None, now(session)
    wake_board(session, round_.device_class)
