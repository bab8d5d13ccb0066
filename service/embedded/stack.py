"""Starting and stopping the stack."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragtune import network
from service.embedded.children import Child
from service.settings import Settings
from wire.room import require_room, require_scratch_room

if TYPE_CHECKING:
    from service.context import Service
    from service.embedded.watched import Watch

_LOOK_SECONDS = 1.0


@dataclass
class Stack:
    url: str
    token: str
    """An admin's, for the process that started the stack. That process can read the database in any case."""
    service: Service
    children: list[Child]
    watch: Watch
    _looked_at: float = 0.0

    def keep_alive(self) -> None:
        """Call it often: it starts again any child that has died. With a watched job, a full disk is an error."""
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self.watch.cancel_abandoned()
            if self.watch:
                _require_room(self.service.settings)
        for child in self.children:
            child.keep_alive()


def _require_room(settings: Settings) -> None:
    require_room(settings.folder(), "RAGTUNE_HOME")
    require_scratch_room()


@contextmanager
def running(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 0,
    search: bool = True,
    worker: bool = True,
    reap: bool = False,
    tls: network.Tls | None = None,
    backend: str | None = None,
    cpu_too: bool = False,
) -> Iterator[Stack]:
    """With neither `search` nor `worker` it is the API alone, which can answer from what is stored."""
    children: list[Child] = []

    def stop_children() -> None:
        for child in children:
            child.ask_to_stop()
        while children:
            children.pop().stop()

    with ExitStack() as cleanup:
        listener = cleanup.enter_context(network.listen(host, port))
        if worker:
            _require_room(settings)
        exposed = not network.is_loopback(host)
        # The stack's own board gets a plain way in, as the certificate need not name this machine's loopback.
        inner = cleanup.enter_context(network.listen()) if worker and (exposed or tls) else listener
        admin_token, board_token = secrets.token_hex(32), secrets.token_hex(32)
        cleanup.callback(stop_children)
        boards = {"worker": backend or "cpu", **({"cpu-worker": "cpu"} if cpu_too else {})} if worker else {}
        for name, device in boards.items():
            arguments = ["--server", network.url_of(inner), f"--backend={device}"]
            children.append(Child(name, "workers", arguments, settings, board_token))
        # Imported only now, so that the worker loads the compiler while this process loads FastAPI.
        from db.tokens import digest_of
        from service.app import create_app
        from service.context import Service
        from service.embedded.server import serving
        from service.embedded.watched import Watch
        from tuner.backends import backend_of

        for device in boards.values():  # A board looks for it too, but would tell only after a job has been stored.
            backend_of(device).require_compiler()
        service = cleanup.enter_context(closing(Service(settings)))
        service.own_tokens.update({digest_of(admin_token): "admin", digest_of(board_token): "device"})
        service.migrate()
        watch = cleanup.enter_context(closing(Watch(service)))
        watch.cancel_abandoned()
        app = create_app(service, reap or search, exposed)
        cleanup.enter_context(serving(app, listener, tls))
        if inner is not listener:
            cleanup.enter_context(serving(app, inner, lifespan=False))
        cleanup.callback(stop_children)  # Again, since the worker needs the API to hand back its round.
        if search:
            children.append(Child("search", "service.search_worker", [], settings))
        yield Stack(network.url_of(listener, tls), admin_token, service, children, watch)
