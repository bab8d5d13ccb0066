"""The search process: `python -P -m service.search_worker`. Of the service's processes, only it loads XGBoost."""

from __future__ import annotations

import gc
import logging
import os
import threading
import time

from db.clock import now
from ragtune.errors import RagtuneError
from service.context import Service
from service.costmodels import learning
from service.jobs.step import run_step
from service.settings import Settings
from wire import broker, lifetime, logs

log = logging.getLogger("service.search")

_HEALTH_SECONDS = 10.0
_PATIENCE_SECONDS = 60.0


def main() -> None:
    gc.set_threshold(100_000)  # A step makes and drops many small objects, and the caches make each collection long.
    logs.start()
    lifetime.exit_when_told()
    os.nice(5)  # On a shared host the API goes first: boards wait for it, while the search works ahead of them.
    service = Service(Settings.from_environment())
    _migrate_when_up(service)

    def step(task_id: int) -> None:
        run_step(service, task_id)

    if lifetime.health_file():
        threading.Thread(target=_watch_health, args=(service,), name="health", daemon=True).start()
    threading.Thread(target=learning.run, args=(service, threading.Event()), name="learning", daemon=True).start()
    log.info("the search process is ready")
    broker.consume(service.broker_url, broker.SEARCH_QUEUE, broker.STEP_TASK, step, service.settings.ca_file)


def _migrate_when_up(service: Service) -> None:
    """The database may be restarting just as this process starts."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            service.migrate()
            return
        except RagtuneError as error:
            if time.monotonic() > deadline:
                raise
            log.warning("%s", error)
            time.sleep(1)


def _watch_health(service: Service) -> None:
    while True:
        try:
            with service.read() as session:
                now(session)
            if broker.is_redis(service.broker_url):
                service.redis.ping()
            lifetime.note_healthy()
        except Exception as error:
            log.warning("the database or the broker does not answer: %s", error)
        time.sleep(_HEALTH_SECONDS)


if __name__ == "__main__":
    main()
