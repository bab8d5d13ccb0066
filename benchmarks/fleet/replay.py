"""Boards that replay recorded times. Only the building and the timing are replaced: the rest is the real worker.

`python -m benchmarks.fleet.replay` records `recording.json` again, from a real job on this machine.
"""

from __future__ import annotations

import json
import os
import random
import statistics
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ragtune
from benchmarks.server import serve
from ragtune.connection import Connection
from ragtune.runtime.target import Target
from tuner.space import Schedule
from tuner.trial import Measurement
from wire import lifetime
from workers.agent import Agent
from workers.board import Board
from workers.devices.base import BoardDevice
from workers.measuring import Built, Checked, Interrupted

RECORDING = Path(__file__).with_name("recording.json")
TARGET = Target(arch="x86_64", isa="avx2", model="simulated replay")

_RECORDED_JOB = Path(__file__).parents[2] / "examples" / "linear.json"


class Replay:
    """It stands in for a `WorkerPool` and its one `Measurer`, and writes down when it was at work."""

    def __init__(self, trial_seconds: float, work_log: Path) -> None:
        recording = json.loads(RECORDING.read_text())
        self._trials, self._bundle_bytes = recording["trials"], recording["bundle_bytes"]
        self._scale = trial_seconds / statistics.mean(trial["build"] + trial["measure"] for trial in self._trials)
        self._work_log = work_log.open("a", buffering=1)
        self._interrupted = threading.Event()
        self.measurer = self

    def share(self, items: Sequence[Any], work: Callable[[Replay, Any], None]) -> None:
        for item in items:
            work(self, item)

    def build(self, task: Any, schedule: Schedule, target: Target | None = None) -> Built:
        """The bundle is noise of the recorded size, and differs for each workload and schedule."""
        bundle = random.Random(f"{task.workload.hash}{schedule}{target}").randbytes(self._bundle_bytes)
        return Built(bundle, {"build": self._spend(self._recorded(bundle)["build"])})

    def measure(self, task: Any, bundle: bytes, control: bytes) -> Measurement:
        recorded = self._recorded(bundle)
        relative = 1.0 if bundle == control else recorded["relative"]
        return Measurement(relative / 100, relative, phases={"time": self._spend(recorded["measure"])})

    def retime(self, task: Any, finalists: Sequence[bytes], control: bytes) -> tuple[None, list[Measurement]]:
        return None, [self.measure(task, bundle, control) for bundle in finalists]

    def check(self, task: Any, bundle: bytes) -> Checked:
        return Checked(0.0, {"check": self._spend(self._recorded(bundle)["measure"])})

    def waiting_for(self) -> str:
        return ""

    def interrupt(self) -> None:
        self._interrupted.set()

    close = interrupt

    def resume(self) -> None:
        self._interrupted.clear()

    def _recorded(self, bundle: bytes) -> dict[str, float]:
        return self._trials[zlib.crc32(bundle) % len(self._trials)]

    def _spend(self, recorded_seconds: float) -> float:
        """Only the time asked for counts as work: waking late on a loaded machine does not."""
        seconds, started = recorded_seconds * self._scale, time.time()
        self._work_log.write(f"{started} {started + seconds}\n")
        if self._interrupted.wait(seconds):
            raise Interrupted("measuring was interrupted")
        return seconds


def run_board(url: str, token: str, name: str, trial_seconds: float, work_log: Path) -> None:
    board = Board(TARGET, cpus=1, memory_bytes=1 << 30, timing="simulated")
    agent = Agent(
        Connection(url, token), name, BoardDevice(TARGET.backend), board, Replay(trial_seconds, work_log), patience=60
    )
    lifetime.exit_when_told()
    agent.serve(on_shut_out=lambda _: os._exit(1))


def busy_seconds(work_log: Path, start: float, end: float) -> float:
    spans = [map(float, line.split()) for line in work_log.read_text().splitlines()]
    return sum(max(0.0, min(until, end) - max(since, start)) for since, until in spans)


def record() -> None:
    with serve() as server, ragtune.Client(server.url) as client:
        job = client.submit(json.loads(_RECORDED_JOB.read_text()), 33).wait()
        size = job.download(server.folder / "tuned.ragtune").stat().st_size // 2  # It holds the baseline too.
        trials = [_times_of(trial) for trial in job.trials()[1:] if trial.status == "ok"]
    about = {"workload": "examples/linear.json", "device_class": job.results[0].device_class, "bundle_bytes": size}
    lines = ",\n".join(f"  {json.dumps(trial)}" for trial in trials)
    RECORDING.write_text(f'{json.dumps(about)[:-1]},\n "trials": [\n{lines}\n]}}\n')


def _times_of(trial: Any) -> dict[str, float]:
    measuring = sum(trial.phases.get(name, 0.0) for name in ("prepare", "load", "check", "time"))
    building = sum(trial.phases.values()) - measuring - trial.phases.get("wait", 0.0)
    return {"relative": round(trial.relative, 3), "build": round(building, 3), "measure": round(measuring, 3)}


if __name__ == "__main__":
    record()
