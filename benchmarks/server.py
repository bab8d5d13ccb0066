"""A fresh `ragtune serve` for the length of a benchmark, and tuning through the command line."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from ragtune import Workload

RAGTUNE = str(Path(sys.executable).with_name("ragtune"))


@dataclass(frozen=True)
class Tuned:
    job: dict[str, Any]
    bundle: Path
    wall_seconds: float


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path
    environment: dict[str, str]

    def tune(self, workload: Workload, **flags: object) -> Tuned:
        """`flags` are those of `ragtune tune`. The bundle lasts until the next call."""
        spec, bundle = self.folder / "workload.json", self.folder / "tuned.ragtune"
        spec.write_text(json.dumps(workload.to_json()))
        options = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        command = [RAGTUNE, "tune", str(spec), "--server", self.url, "--out", str(bundle), "--json", *options]
        start = time.perf_counter()
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"ragtune tune failed:\n{done.stderr[-2000:]}")
        return Tuned(json.loads(done.stdout), bundle, time.perf_counter() - start)


@contextlib.contextmanager
def serve() -> Iterator[Server]:
    """It starts with an empty database, so no job gains from an earlier run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAGTUNE_")}
        server = Server(f"http://127.0.0.1:{port}", folder, environment | {"RAGTUNE_HOME": str(folder / "home")})
        log = folder / "serve.log"
        with log.open("w") as output:
            command = [RAGTUNE, "serve", "--port", str(port)]
            process = subprocess.Popen(command, env=server.environment, stdout=output, stderr=output)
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
