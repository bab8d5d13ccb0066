"""The service's processes, started by the commands that an operator would type."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks.fleet.servers import Postgres, Redis, free_port, wait_for

RAGTUNE = str(Path(sys.executable).with_name("ragtune"))


class Process:
    """One `ragtune` command, which can be killed and started again. Its log is kept across starts."""

    def __init__(self, arguments: Sequence[object], environment: Mapping[str, str], log: Path) -> None:
        self._command, self._environment, self.log = [RAGTUNE, *map(str, arguments)], environment, log
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.running = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)

    def kill(self) -> None:
        self.running.kill()
        self.running.wait()

    def check(self) -> None:
        if self.running.poll() is not None:
            raise RuntimeError(f"{self.log.stem} ended with {self.running.returncode}:\n{self.log.read_text()[-3000:]}")

    def records(self) -> Iterator[dict[str, Any]]:
        for line in self.log.read_text().splitlines():
            with suppress(ValueError):  # A kill can cut a line short.
                yield json.loads(line)


@dataclass(frozen=True)
class Api:
    process: Process
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait(self) -> None:
        def answers() -> bool:
            self.process.check()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/healthz", trust_env=False).is_success
            return False

        wait_for(answers, "the API")


class Cluster:
    def __init__(self, cleanup: ExitStack, settings: Mapping[str, str]) -> None:
        self.cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ragtune-fleet-")))
        self.postgres, self.redis = cleanup.enter_context(Postgres()), cleanup.enter_context(Redis())
        self._plain = {name: value for name, value in os.environ.items() if not name.startswith("RAGTUNE_")}
        self._plain |= {"RAGTUNE_HOME": str(self.folder / "home"), "RAGTUNE_LOG_FORMAT": "json"}
        self._settings = {"RAGTUNE_DATABASE_URL": self.postgres.url(), "RAGTUNE_BROKER_URL": self.redis.url, **settings}
        self.processes: list[Process] = []

    def api(self, **settings: str) -> Api:
        port = free_port()
        return Api(
            self._start(["serve", "--no-worker", "--no-search", "--port", port], self._settings | settings), port
        )

    def search(self) -> Process:
        return self._start(["search"], self._settings)

    def worker(self, url: str, token: str, name: str) -> Process:
        """It is told nothing of the database or the broker."""
        return self._start(["worker", "--server", url, "--name", name], {"RAGTUNE_TOKEN": token})

    def _start(self, arguments: Sequence[object], settings: Mapping[str, str]) -> Process:
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        self.processes.append(Process(arguments, {**self._plain, **settings}, log))
        self.cleanup.callback(self.processes[-1].kill)
        return self.processes[-1]


@contextmanager
def cluster(**settings: str) -> Iterator[Cluster]:
    with ExitStack() as cleanup:
        yield Cluster(cleanup, settings)
