"""Starting and stopping the stack."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
    settings: Settings, host: str = "127.0.0.1", port: int = 0, search: bool = True, worker: bool = True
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
        url = network.url_of(listener)
        cleanup.callback(stop_children)
        if worker:
            children.append(Child("worker", "workers", ["--server", url], settings))
        # Imported only now, so that the worker loads the compiler while this process loads FastAPI.
        from service.embedded.server import serving

        service = cleanup.enter_context(serving(settings, listener, reap=search))
        cleanup.callback(stop_children)  # Again, since the worker needs the API to hand back its round.
        if search:
            children.append(Child("search", "service.search_worker", [], settings))
        yield Stack(url, service, children)
