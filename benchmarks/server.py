"""A fresh `ragtune serve` for the length of a benchmark."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.command import RAGTUNE, Tuned, environment_of, tune
from ragtune import Workload


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path
    environment: dict[str, str]
    ragtune: str = RAGTUNE

    def tune(self, workload: Workload, **flags: object) -> Tuned:
        """`flags` are those of `ragtune tune`. The bundle lasts until the next call."""
        return tune(workload, self.folder, self.ragtune, server=self.url, **flags)


@contextlib.contextmanager
def serve(ragtune: str = RAGTUNE, port: int = 0) -> Iterator[Server]:
    """It starts with an empty database, so no job gains from an earlier run. Port 0 is any free one."""
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        server = Server(f"http://127.0.0.1:{port}", folder, environment_of(folder / "home"), ragtune)
        log = folder / "serve.log"
        with log.open("w") as output:
            command = [ragtune, "serve", "--port", str(port)]
            process = subprocess.Popen(command, env=server.environment, cwd=folder, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 120
            while not _has_a_device(server.url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"ragtune serve did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
            process.wait()


def _has_a_device(url: str) -> bool:
    try:
        return bool(httpx.get(f"{url}/v1/devices", trust_env=False).json().get("items"))
    except httpx.TransportError:
        return False
