"""A job, as the client sees it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ragtune import files, rest
from ragtune.connection import Connection
from ragtune.errors import JobError, WaitTimeout
from ragtune.limits import MAX_PAGE
from ragtune.records import Record


class Job(Record):
    """A job as it was when last fetched: `id`, `state`, `workload_hash`, `labels`, `results` and more."""

    def __init__(self, connection: Connection, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._connection = connection
        self._path = f"/v1/jobs/{fields['id']}"

    @property
    def ended(self) -> bool:
        return self["state"] not in ("queued", "running")

    def refresh(self) -> Self:
        self.update(self._connection.json("GET", self._path))
        return self

    def wait(self, timeout: float | None = None) -> Self:
        """Return when the job has succeeded or been cancelled. Raises JobError if it failed."""
        started = time.monotonic()
        while not self.ended:
            waited = time.monotonic() - started
            left = float("inf") if timeout is None else timeout - waited
            time.sleep(max(0.0, min(0.05 + waited / 20, 1.0, left)))
            self.update(self._connection.json("GET", self._path, min(rest.RESTART_SECONDS, left)))
            if left <= 0 and not self.ended:
                why = f", waiting for {self.waiting_for}" if self.waiting_for else ""
                raise WaitTimeout(f"job {self.id} is still {self.state} after {timeout:g} s{why}")
        if self.state == "failed":
            raise JobError(f"job {self.id} failed: {self.error}")
        return self

    def cancel(self) -> Self:
        """Stop the job, and keep the best so far."""
        self.update(self._connection.json("POST", f"{self._path}/cancel"))
        return self

    def trials(self) -> list[Record]:
        return list(rest.items(self._connection, f"{self._path}/trials", {"limit": MAX_PAGE}))

    def finalists(self) -> list[Record]:
        """What the final rounds timed in turns on held-out batches: its own best, the default and the stored best."""
        return list(rest.items(self._connection, f"{self._path}/finalists", {}))

    def kernels(self) -> list[Record]:
        """Of a model, for each device class: its `kernels` with their times, and its `check` against the original."""
        return list(rest.items(self._connection, f"{self._path}/kernels", {}))

    def events(self, after: int = 0) -> Iterator[Record]:
        """Each event's `id`, `event` and `data`, until the job ends. A broken stream resumes where it stopped."""
        return rest.events(self._connection, f"{self._path}/events", {}, after, endless=False)

    def download(self, path: files.FilePath) -> Path:
        """Save this job's own result, which under `fix` or `schedule` may not be the workload's best."""
        return rest.save_bundle(self._connection, f"{self._path}/bundle", {}, path)
