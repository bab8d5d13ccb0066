"""Starting and stopping the stack."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from service import network
from service.embedded.children import Child
from service.settings import Settings

if TYPE_CHECKING:
    from service.context import Service


@dataclass(frozen=True)
class Stack:
    url: str
    token: str
    """An admin's, for the process that started the stack. That process can read the database in any case."""
    service: Service
    children: list[Child]

    def keep_alive(self) -> None:
        """Call it often: it starts again any child that has died."""
        for child in self.children:
            child.keep_alive()

    def watching(self, job_id: str) -> AbstractContextManager[None]:
        from service.embedded.watched import watching

        return watching(self.service, job_id)


@contextmanager
def running(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 0,
    search: bool = True,
    worker: bool = True,
    reap: bool = False,
    tls: network.Tls | None = None,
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
        exposed = not network.is_loopback(host)
        # The stack's own board gets a plain way in, as the certificate need not name this machine's loopback.
        inner = cleanup.enter_context(network.listen()) if worker and (exposed or tls) else listener
        admin_token, board_token = secrets.token_hex(32), secrets.token_hex(32)
        cleanup.callback(stop_children)
        if worker:
            children.append(Child("worker", "workers", ["--server", network.url_of(inner)], settings, board_token))
        # Imported only now, so that the worker loads the compiler while this process loads FastAPI.
        from db.tokens import digest_of
        from service.api.app import create_app
        from service.context import Service
        from service.embedded import watched
        from service.embedded.server import serving

        service = cleanup.enter_context(closing(Service(settings)))
        service.own_tokens.update({digest_of(admin_token): "admin", digest_of(board_token): "device"})
        service.migrate()
        watched.cancel_abandoned(service)
        app = create_app(service, reap or search, exposed)
        cleanup.enter_context(serving(app, listener, tls))
        if inner is not listener:
            cleanup.enter_context(serving(app, inner, lifespan=False))
        cleanup.callback(stop_children)  # Again, since the worker needs the API to hand back its round.
        if search:
            children.append(Child("search", "service.search_worker", [], settings))
        yield Stack(network.url_of(listener, tls), admin_token, service, children)
