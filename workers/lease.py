"""A board's calls about the one round that it holds."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from ragtune.connection import is_transient
from ragtune.errors import ServiceError
from ragtune.limits import MAX_UPLOAD_BYTES
from wire.messages import Assignment, Refusal, TrialReport
from workers.client import BoardClient

log = logging.getLogger(__name__)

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
    """Reports go with the next renewal, so the board never waits for the service between trials."""

    def __init__(self, client: BoardClient, assignment: Assignment, cache: BundleCache) -> None:
        self.assignment = assignment
        self._client, self._cache = client, cache
        self._path = f"rounds/{assignment.round_id}/attempts/{assignment.attempt}"
        self._unsent: list[TrialReport] = []
        self._sending = threading.Lock()

    @contextmanager
    def renewing(self, on_lost: Callable[[], None], waiting_for: Callable[[], str] = str) -> Iterator[None]:
        """Renew from a thread, since one trial may outlast the lease. `on_lost` is never called after the block."""
        done, guard = threading.Event(), threading.Lock()

        def renew() -> None:
            while not done.wait(self.assignment.renew_seconds):
                try:
                    self._send(f"reports?{urlencode({'waiting_for': waiting_for()})}")
                except ServiceError as error:
                    with guard:
                        if not is_transient(error) and not done.is_set():
                            return on_lost()

        threading.Thread(target=renew, name="lease", daemon=True).start()
        try:
            yield
        finally:
            with guard:
                done.set()

    def download(self, digest: str | None) -> bytes:
        return self._cache.get(str(digest), lambda: self.fetch(digest))

    def fetch(self, digest: str | None) -> bytes:
        """Without the cache."""
        return self._client.call("GET", f"{self._path}/blobs/{digest}", PATIENCE_SECONDS)

    def report(self, reports: Sequence[TrialReport]) -> None:
        for bundle in [report.bundle for report in reports if report.bundle]:
            self._cache.get(hashlib.sha256(bundle).hexdigest(), bundle.__bytes__)
        self._unsent.extend(reports)

    def refuse(self, reason: str, bad_input: bool) -> None:
        with suppress(ServiceError):
            refusal = Refusal(reason=reason, bad_input=bad_input).model_dump()
            self._client.call("POST", f"{self._path}/refuse", PATIENCE_SECONDS, json=refusal)

    def release(self, go_on: bool) -> bytes:
        """Send what is left, and end the lease. With `go_on`, the answer is that of a claim."""
        return self._send(f"release?go_on={go_on}", PATIENCE_SECONDS)

    def _send(self, action: str, patience: float = 0.0) -> bytes:
        with self._sending:
            batch = self._unsent[:]
            if sum(len(report.bundle or b"") for report in batch) > MAX_UPLOAD_BYTES:
                for report in batch:
                    self._post("reports", [report], patience)
                batch = []
            return self._post(action, batch, patience)

    def _post(self, action: str, batch: list[TrialReport], patience: float) -> bytes:
        answer = self._client.call(
            "POST", f"{self._path}/{action}", patience, json=[one.model_dump(mode="json") for one in batch]
        )
        del self._unsent[: len(batch)]
        for report in batch:
            if report.measurement:
                facts = {"round": self.assignment.round_id, "trial": report.trial_id}
                log.info(
                    "trial %s was accepted", report.trial_id, extra=facts | {"seconds": report.measurement.seconds}
                )
        return answer
