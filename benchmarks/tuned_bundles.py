"""A folder of the bundles that one `ragtune` command has tuned, so that no job is run twice."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from benchmarks.server import Server, serve
from ragtune import Workload
from ragtune.files import write_bytes


class TunedBundles(contextlib.ExitStack):
    """One server runs all the jobs. It starts with the first, and stops when this is closed."""

    def __init__(self, folder: Path, ragtune: str | None, trials: int, port: int = 0) -> None:
        """Without a command, it has only the bundles that are in the folder."""
        super().__init__()
        self._folder, self._ragtune, self._trials, self._port = folder, ragtune, trials, port
        self._server: Server | None = None

    def path(self, name: str, workload: Workload, threads: int) -> Path:
        return self._folder / f"{name}-{workload.hash[:8]}-{self._trials}trials-{threads}threads.ragtune"

    def over_padding(self, name: str, workload: Workload, threads: int) -> float | None:
        """As the bundle's job measured it."""
        path = self.path(name, workload, threads).with_suffix(".json")
        return json.loads(path.read_text())["over_padding"] if path.exists() else None

    def tune(self, name: str, workload: Workload, threads: int) -> float | None:
        """The seconds that the job took, or None if none was run."""
        path = self.path(name, workload, threads)
        if path.exists() or not self._ragtune:
            return None
        if self._server is None:
            self._server = self.enter_context(serve(self._ragtune, self._port))
        tuned = self._server.tune(workload, trials=self._trials, threads=threads)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_bytes(path.with_suffix(".json"), json.dumps({"over_padding": tuned.over_padding}).encode())
        write_bytes(path, tuned.bundle.read_bytes())
        return tuned.wall_seconds
