"""A board as the service sees it: it registers, beats, claims rounds and leaves. It makes outgoing calls only."""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from ragtune.connection import LOOPBACK, Connection
from ragtune.errors import InputError, RagtuneError, ServiceError
from ragtune.version import VERSION
from tuner.backends import get_backend
from wire import broker
from wire.messages import LEASE_LOST, Assignment, Pulse, Registration, Welcome
from workers.board import Board
from workers.client import BoardClient
from workers.devices.base import BoardDevice
from workers.lease import BundleCache, Lease
from workers.measuring import Interrupted
from workers.pool import WorkerPool
from workers.stages import run_stage

log = logging.getLogger(__name__)

_SHUT_OUT = (401, 403)


class Agent:
    def __init__(
        self,
        connection: Connection,
        name: str,
        device: BoardDevice,
        board: Board,
        pool: WorkerPool,
        patience: float = 0.0,
        name_was_chosen: bool = True,
    ) -> None:
        """Register, waiting `patience` seconds for a service that is still starting."""
        self._connection, self._device, self._pool = connection, device, pool
        self._cache = BundleCache()
        self._leaving = threading.Event()
        self._working = threading.Lock()
        facts = Registration(
            **vars(board),
            name=name,
            name_was_chosen=name_was_chosen,
            host=socket.gethostname(),
            version=VERSION,
            generator_version=get_backend(board.target.backend).generator_version,
        )
        answer = connection.json("POST", "/v1/boards", patience, json=facts.model_dump(mode="json"))
        self.welcome = Welcome.model_validate(answer)
        watch = device.throttling() if board.timing == "measured" else None
        self._client = BoardClient(connection, self.welcome.device_id, watch)

    def serve(self, on_shut_out: Callable[[RagtuneError], None]) -> None:
        """Work for ever. `on_shut_out` is called, from another thread, if the service no longer accepts this board."""
        threading.Thread(target=self._beat, args=(on_shut_out,), name="heartbeat", daemon=True).start()
        url = reachable_broker(
            self.welcome.broker_url, self._connection.url, os.environ.get("RAGTUNE_BOARD_BROKER_URL")
        )
        broker.consume(url, self.welcome.queue, broker.WORK_TASK, self.work, self._connection.ca_file)

    def work(self) -> None:
        """Run stages until the service has none for this board."""
        with self._working:
            lease = self._claim()
            while lease:
                lease = self._run(lease)

    def leave(self) -> None:
        """Hand back the round in hand, so that another board need not wait for its lease to lapse."""
        self._leaving.set()
        self._pool.interrupt()
        with self._working:
            self._pool.close()
        with suppress(ServiceError):
            self._client.call("POST", "leave")

    def _beat(self, on_shut_out: Callable[[RagtuneError], None]) -> None:
        """A busy Celery worker sends no heartbeats of its own."""
        period = self.welcome.heartbeat_seconds
        while not self._leaving.wait(period):
            if self._working.locked() and time.monotonic() < self._client.heard_at + 2 * period:
                continue
            try:
                pulse = Pulse.model_validate_json(self._client.call("POST", "heartbeat"))
            except (ServiceError, ValueError) as error:
                if isinstance(error, ServiceError) and error.status in _SHUT_OUT:
                    return on_shut_out(error)
                log.warning("a heartbeat failed: %s", error)
                continue
            if pulse.work and not self._working.locked():
                threading.Thread(target=self.work, name="work", daemon=True).start()

    def _claim(self) -> Lease | None:
        try:
            return None if self._leaving.is_set() else self._lease_from(self._client.call("POST", "claim"))
        except ServiceError as error:
            log.warning("a claim failed, so the service will wake this board again: %s", error)
            return None

    def _lease_from(self, answer: bytes) -> Lease | None:
        claimed = json.loads(answer)
        return None if claimed is None else Lease(self._client, Assignment(**claimed), self._cache)

    def _run(self, lease: Lease) -> Lease | None:
        """Returns the next one."""
        assignment = lease.assignment
        name = f"the {assignment.stage} stage of round {assignment.round_id}"
        facts = {"device": self.welcome.name, "round": assignment.round_id, "attempt": assignment.attempt}
        try:
            outcome = self._run_stage(lease)
            answer = lease.release(go_on=not self._leaving.is_set())
            log.info("%s %s", outcome, name, extra=facts)
            return self._lease_from(answer)
        except ServiceError as error:
            log.info("dropped %s: %s", name, error, extra=facts | {"status": error.status})
            if isinstance(error, InputError):
                lease.refuse(f"the service refused a board's call: {error}", bad_input=False)
            if error.status != LEASE_LOST:
                return None
        except InputError as error:
            lease.refuse(str(error), bad_input=True)
        except Exception as error:
            log.exception("%s failed", name, extra=facts)
            cause = str(error) if isinstance(error, RagtuneError) else repr(error)
            lease.refuse(f"the board failed: {cause}", bad_input=False)
        return self._claim()

    def _run_stage(self, lease: Lease) -> str:
        self._pool.resume()
        if self._leaving.is_set():
            return "handed back"
        self._client.load.note(busy=True)
        try:
            with lease.renewing(on_lost=self._pool.interrupt, waiting_for=self._pool.waiting_for):
                run_stage(lease, self._device, self._pool)
        except Interrupted:
            return "stopped"
        finally:
            self._client.load.note(busy=False)
        return "finished"


def reachable_broker(broker_url: str, server_url: str, instead: str | None = None) -> str:
    """A service that names its Redis by loopback means its own machine. `instead` replaces all but the login."""
    parts, server = urlsplit(broker_url), urlsplit(server_url).hostname or ""
    if not broker.is_redis(broker_url):
        return broker_url
    if instead:
        broker.check_url(instead, "RAGTUNE_BOARD_BROKER_URL")
        scheme, address = urlsplit(instead).scheme, urlsplit(instead).netloc.rpartition("@")[2]
    elif parts.hostname in LOOPBACK and server not in LOOPBACK:
        scheme, address = parts.scheme, f"{f'[{server}]' if ':' in server else server}:{parts.port or 6379}"
    else:
        return broker_url
    return parts._replace(scheme=scheme, netloc=f"{parts.netloc.rpartition('@')[0]}@{address}").geturl()
