"""Running the routes under uvicorn, until a signal."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from ragtune.host.limits import STALL_SECONDS
from ragtune.host.state import Host
from ragtune.network import drop_stalled_clients

_READING_SECONDS = 10.0
"""At the end, for clients to read answers that are ready."""


class _Server(uvicorn.Server):
    """Every request that has begun is answered, however long that takes. A client that never reads is given up."""

    def __init__(self, config: uvicorn.Config, host: Host) -> None:
        super().__init__(config)
        self._host = host

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(super().shutdown(sockets))
        while self._host.pending and not ending.done():
            await asyncio.wait([ending], timeout=0.1)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ending, _READING_SECONDS)


def serve(app: FastAPI, host: Host, listener: socket.socket, announce: Callable[[], None]) -> None:
    # Clients drop an idle connection after 5 s. Outlasting them means that none sends on one that is closing.
    config = uvicorn.Config(
        app, timeout_keep_alive=75, log_config=None, access_log=False, proxy_headers=False, ws="none", lifespan="off"
    )
    drop_stalled_clients(listener, STALL_SECONDS)
    server = _Server(config, host)
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again when it is done, which would end the process with that status.
        signal.signal(number, server.handle_exit)
    gc.freeze()  # Else each full collection walks all that was imported.
    announce()
    server.run([listener])
