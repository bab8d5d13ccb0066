"""The API under uvicorn, in a thread."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI

from ragtune.errors import InputError, RagtuneError
from ragtune.network import Tls, drop_stalled_clients
from service.api import spooling


@contextmanager
def serving(app: FastAPI, listener: socket.socket, tls: Tls | None = None, lifespan: bool = True) -> Iterator[None]:
    files: dict[str, Any] = {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key} if tls else {}
    # Clients drop an idle connection after 5 s. Outlasting them means that none sends on one that is closing.
    config = uvicorn.Config(
        app,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
        log_config=None,
        access_log=False,
        loop="asyncio",
        ws="none",
        lifespan="on" if lifespan else "off",
        **files,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InputError(f"--tls-cert and --tls-key must be a PEM certificate and its key: {error}") from None
    drop_stalled_clients(listener, spooling.STALL_SECONDS)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise RagtuneError("the API did not start")
            time.sleep(0.01)
        yield
    finally:
        app.state.event_poller.stop()
        server.should_exit = True
        thread.join()
