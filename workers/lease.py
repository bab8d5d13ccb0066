"""A board's calls about the one round that it holds."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ragtune.connection import Connection
from ragtune.errors import ServiceError
from wire.messages import LEASE_LOST, Assignment, Refusal, Stored, TrialReport

PATIENCE_SECONDS = 60.0
"""How long a result is offered to a service that is away. After that, the round is run again."""

_CACHED_BUNDLES = 64


class BundleCache:
    """The latest bundles by digest, so that a board which measures what it built downloads nothing."""

    def __init__(self) -> None:
        self._bundles: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, digest: str, fetch: Callable[[], bytes]) -> bytes:
        with self._lock:
            if digest not in self._bundles:
                self._bundles[digest] = fetch()
            self._bundles.move_to_end(digest)
            if len(self._bundles) > _CACHED_BUNDLES:
                self._bundles.popitem(last=False)
            return self._bundles[digest]


class Lease:
    def __init__(self, connection: Connection, assignment: Assignment, cache: BundleCache) -> None:
        self.assignment = assignment
        self._connection, self._cache = connection, cache
        self._path = f"/v1/boards/rounds/{assignment.round_id}/attempts/{assignment.attempt}"

    @contextmanager
    def renewing(self, on_lost: Callable[[], None]) -> Iterator[None]:
        """Renew from a thread, since one trial may outlast the lease. `on_lost` is never called after the block."""
        done, guard = threading.Event(), threading.Lock()

        def renew() -> None:
            while not done.wait(self.assignment.renew_seconds):
                try:
                    self._connection.request("POST", f"{self._path}/renew")
                except ServiceError as error:
                    with guard:
                        if error.status == LEASE_LOST and not done.is_set():
                            return on_lost()

        threading.Thread(target=renew, name="lease", daemon=True).start()
        try:
            yield
        finally:
            with guard:
                done.set()

    def upload(self, bundle: bytes) -> str:
        answer = self._post("blobs", content=bundle, headers={"Content-Type": "application/octet-stream"})
        digest = Stored.model_validate_json(answer).digest
        self._cache.get(digest, lambda: bundle)
        return digest

    def download(self, digest: str | None) -> bytes:
        path = f"{self._path}/blobs/{digest}"
        return self._cache.get(str(digest), lambda: self._connection.request("GET", path, PATIENCE_SECONDS))

    def report(self, reports: Sequence[TrialReport]) -> None:
        self._post("reports", json=[report.model_dump(mode="json") for report in reports])

    def refuse(self, reason: str, bad_input: bool) -> None:
        with suppress(ServiceError):
            self._post("refuse", json=Refusal(reason=reason, bad_input=bad_input).model_dump())

    def release(self) -> None:
        """If this fails, the lease lapses to the same effect."""
        with suppress(ServiceError):
            self._post("release")

    def _post(self, action: str, **options: Any) -> bytes:
        return self._connection.request("POST", f"{self._path}/{action}", PATIENCE_SECONDS, **options)
