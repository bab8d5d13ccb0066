"""The API under uvicorn, in a thread."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import uvicorn
from sqlalchemy.exc import DBAPIError

from db import migrations
from ragtune.errors import RagtuneError
from service.api.app import create_app
from service.context import Service
from service.embedded import watched
from service.settings import Settings


@contextmanager
def serving(settings: Settings, listener: socket.socket, reap: bool = True) -> Iterator[Service]:
    with closing(Service(settings)) as service:
        try:
            migrations.upgrade(service.database)
            watched.cancel_abandoned(service)
        except DBAPIError as error:
            raise RagtuneError(f"cannot use the database {service.database.engine.url}: {error.orig}") from None
        # Clients drop an idle connection after 5 s. Outlasting them means that none sends on one that is closing.
        config = uvicorn.Config(
            create_app(service, reap),
            timeout_keep_alive=30,
            timeout_graceful_shutdown=1,
            log_config=None,
            access_log=False,
            ws="none",
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RagtuneError("the API did not start")
                time.sleep(0.01)
            yield service
        finally:
            server.should_exit = True
            thread.join()
