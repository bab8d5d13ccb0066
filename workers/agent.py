"""A board as the service sees it: it registers, beats, claims rounds and leaves. It makes outgoing calls only."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from ragtune.connection import Connection
from ragtune.errors import InputError, ServiceError
from ragtune.version import VERSION
from tuner.backends import get_backend
from wire.messages import LEASE_LOST, Assignment, Registration, Welcome
from workers.crew import Crew
from workers.lease import BundleCache, Lease
from workers.measuring import Interrupted
from workers.probe import Device
from workers.stages import run_stage

log = logging.getLogger(__name__)


class Agent:
    def __init__(self, connection: Connection, device: Device, crew: Crew, patience: float = 0.0) -> None:
        """Register, waiting `patience` seconds for a service that is still starting."""
        self._connection, self._crew = connection, crew
        self._cache = BundleCache()
        self._leaving = threading.Event()
        self._working = threading.Lock()
        generator = get_backend(device.target.backend).generator_version
        facts = Registration(**vars(device), version=VERSION, generator_version=generator).model_dump(mode="json")
        self.welcome = Welcome.model_validate(connection.json("POST", "/v1/boards", patience, json=facts))
        self._path = f"/v1/boards/{self.welcome.device_id}"

    def beat(self) -> None:
        """Until the board leaves. A busy Celery worker sends no heartbeats of its own."""
        while not self._leaving.wait(self.welcome.heartbeat_seconds):
            try:
                self._connection.request("POST", f"{self._path}/heartbeat")
            except ServiceError as error:
                log.warning("a heartbeat failed: %s", error)

    def work(self) -> None:
        """Run stages until the service has none for this board."""
        while self.work_once():
            pass

    def work_once(self) -> bool:
        with self._working:
            self._crew.resume()
            if self._leaving.is_set():
                return False
            try:
                claimed = self._connection.json("POST", f"{self._path}/claim")
            except ServiceError as error:
                log.warning("a claim failed, so the service will wake this board again: %s", error)
                return False
            return claimed is not None and self._run(Lease(self._connection, Assignment(**claimed), self._cache))

    def leave(self) -> None:
        """Hand back the round in hand, so that another board need not wait for its lease to lapse."""
        self._leaving.set()
        self._crew.interrupt()
        with self._working:
            self._crew.close()
        with suppress(ServiceError):
            self._connection.request("POST", f"{self._path}/leave")

    def _run(self, lease: Lease) -> bool:
        """Return whether to claim again at once."""
        name = f"the {lease.assignment.stage} stage of round {lease.assignment.round_id}"
        try:
            with lease.renewing(on_lost=self._crew.interrupt):
                run_stage(lease, self._crew)
            log.info("finished %s", name)
        except Interrupted:
            log.info("stopped %s", name)
        except ServiceError as error:
            log.info("dropped %s: %s", name, error)
            if isinstance(error, InputError):
                lease.refuse(f"the service refused a board's report: {error}", bad_input=False)
            return error.status == LEASE_LOST
        except InputError as error:
            lease.refuse(str(error), bad_input=True)
            return True
        except Exception as error:
            log.exception("%s failed", name)
            lease.refuse(f"the board failed: {error!r}", bad_input=False)
            return True
        lease.release()
        return True
