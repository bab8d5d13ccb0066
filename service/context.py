"""What every process of the service holds: the settings, the database and the broker."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from db import devices, migrations
from db.clock import now
from db.engine import Database, advice_on
from db.models import Round, Task
from ragtune.errors import RagtuneError
from service.settings import Settings
from wire import broker

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
"""After a failure, messages are dropped for this long, so that they do not pile up behind a broker that is away."""


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.broker_url = settings.broker_url or broker.folder_url(settings.folder("broker"))
        broker.check_url(self.broker_url, "RAGTUNE_BROKER_URL")
        broker.check_url(settings.board_broker_url or self.broker_url, "RAGTUNE_BOARD_BROKER_URL")
        url = settings.database_url or URL.create("sqlite", database=str(settings.folder() / "ragtune.db"))
        self.database = Database(url)
        self.own_tokens: dict[str, str] = {}
        """Roles by digest, for the command and the board that this process started. They are never stored."""
        self._sender = broker.Sender(self.broker_url, settings.ca_file)
        self._outbox = ThreadPoolExecutor(1, "outbox")
        self._paused_until = 0.0

    @functools.cached_property
    def redis(self) -> Any:
        return broker.redis_client(self.broker_url, self.settings.ca_file)

    def migrate(self) -> None:
        try:
            migrations.upgrade(self.database)
        except DBAPIError as error:
            shown = self.database.engine.url.set(query={})
            advice = f"; {found}" if (found := advice_on(error)) else ""
            raise RagtuneError(f"cannot use the database {shown}: {error.orig}{advice}") from None

    def read(self) -> AbstractContextManager[Session]:
        return self.database.read()

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. The consumers that it wakes hear after it has committed, and no request waits for that."""
        with self.database.write() as session:
            yield session
        for message in session.info.pop("messages", ()):
            with suppress(RuntimeError):  # The service is closing.
                self._outbox.submit(self._send, *message)

    def flush(self) -> None:
        """Wait until the messages of every transaction so far have been sent, or given up."""
        self._outbox.submit(lambda: None).result()

    def close(self) -> None:
        self._outbox.shutdown()
        self._sender.close()
        if "redis" in vars(self):
            self.redis.close()
        self.database.close()

    def _send(self, queue: str, task: str, arguments: list[int]) -> None:
        if time.monotonic() < self._paused_until:
            return
        try:
            self._sender.send(queue, task, arguments)
        except Exception as error:
            log.warning("could not wake %s, so the reaper will: %s", queue, error)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS


def request_step(session: Session, task: Task) -> None:
    task.step_due_at = now(session)
    task.step_requests += 1
    session.info.setdefault("messages", []).append((broker.SEARCH_QUEUE, broker.STEP_TASK, [task.id]))


def wake_board(session: Session, device_class: str) -> None:
    """Busy boards claim again by themselves, and messages to them would only pile up."""
    if devices.any_idle(session, device_class):
        session.info.setdefault("messages", []).append((broker.board_queue(device_class), broker.WORK_TASK, []))


def queue_round(session: Session, round_: Round, wake: bool = True) -> None:
    round_.state, round_.lease_expires_at, round_.woken_at = "queued", None, now(session)
    if wake:
        wake_board(session, round_.device_class)
    if wake and round_.stage == "build":
        for device_class in {worker.device_class for worker in devices.builders_for(session, round_.device_class)}:
            wake_board(session, device_class)
