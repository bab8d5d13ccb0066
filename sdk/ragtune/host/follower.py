"""Keeping the server on the bundle that a service serves for its workload."""

from __future__ import annotations

import logging
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from ragtune.client import Client
from ragtune.errors import BundleError, InputError, RagtuneError, RequestError
from ragtune.host.state import Host, workload_hash_of
from ragtune.records import Record
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import read_model_manifest

log = logging.getLogger("ragtune.host")


class Follower:
    """It asks what is served, and not what is newest or fastest, so a pin and a rollback reach it as a job does.

    Whatever fails, the model in use stays, and the next look tries again.
    """

    def __init__(
        self, host: Host, client: Client, workload_hash: str, device_class: str, load: Callable[[Path], Model]
    ) -> None:
        self._host, self._client, self._hash, self._load = host, client, workload_hash, load
        model = host.tasks.model
        own = model.libraries[0]
        # This machine's class and threads, if the service has them; else those that the bundle was tuned for.
        classes, counts = (device_class, own.target.device_class), (model.threads, own.threads, None)
        self._places = list(dict.fromkeys((name, threads) for name in classes for threads in counts))
        self._trial: int | None = None
        self._refused: tuple[int, str] | None = None
        """A trial whose bundle cannot be used, and why. It is not fetched again."""
        self._error: str | None = None
        self._publish()

    def run(self, seconds: float, stop: threading.Event) -> None:
        while True:
            self.look()
            if stop.wait(seconds):
                return

    def look(self) -> None:
        error = None
        try:
            self._catch_up()
        except Exception as failure:
            error = str(failure)
            self._host.metrics.follow_failures.inc()
            if error != self._error:
                is_expected = isinstance(failure, RagtuneError | OSError)
                log.warning("keeping the bundle in use: %s", error, exc_info=not is_expected)
        self._error = error
        self._publish()

    def _publish(self) -> None:
        self._host.following = {"workload_hash": self._hash, "trial_id": self._trial, "error": self._error}

    def _catch_up(self) -> None:
        best = self._best()
        if best.trial_id == self._trial:
            return
        if self._refused and self._refused[0] == best.trial_id:
            raise BundleError(self._refused[1])
        with tempfile.TemporaryDirectory(prefix="ragtune-host-") as folder:
            path = self._client.download(self._hash, Path(folder, "best.ragtune"), best.device_class, best.threads)
            if self._best().change_id != best.change_id:
                return  # The download may be of either, so the next look fetches again.
            try:
                self._adopt(path, best.trial_id)
            except InputError as error:
                self._refused = best.trial_id, f"trial {best.trial_id}: {error}".replace(str(path), "its bundle")
                raise BundleError(self._refused[1]) from None
        self._trial = best.trial_id

    def _best(self) -> Record:
        """The workload's own. The nearest one's was timed on other lengths than the bundle in use."""
        cause = f"it has none for {self._places[0][0]}"
        for device_class, threads in self._places:
            try:
                best = self._client.best(self._hash, device_class, threads)
            except RequestError as error:
                cause = str(error)
                continue
            if best.change_id is not None:
                return best
        raise RagtuneError(f"{self._client.url} serves no bundle of workload {self._hash} for this machine: {cause}")

    def _adopt(self, path: Path, trial: int) -> None:
        """The manifest is judged before any of the bundle's code is loaded."""
        in_use, offered = self._host.tasks.model, read_model_manifest(path)
        if offered.operator.get("digest") != in_use.manifest.operator.get("digest"):
            raise BundleError("its bundle is of another model")
        if workload_hash_of(offered) != self._hash:
            raise BundleError("its bundle is of another workload")
        model = self._load(path)
        if _what_runs(model) != _what_runs(in_use):
            self._host.swap(model)
            log.info("swapped to trial %d of workload %s", trial, self._hash)


def _what_runs(model: Model) -> object:
    manifest = model.manifest
    libraries = [library.digest for library in model.libraries]
    return manifest.workload, manifest.digests, manifest.text, manifest.chunkings, libraries
