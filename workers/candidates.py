"""`python FOLDER`, for a folder from `ragtune candidates`: check and time each as a board does, then meet PyTorch."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from measure.bench.session import BenchSession
from ragtune import Workload
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.executor import GpuExecutor
from tuner.trial import Failure
from workers.measuring import Measurer, Task

_SECONDS_A_TURN = 0.1


def run(folder: Path, device: str, turns: int) -> dict[str, Any]:
    if not isinstance(get_executor(device), GpuExecutor):
        raise InputError(f"--device must be a GPU, such as cuda:0, not {device!r}")
    workload = Workload.parse(json.loads((folder / "kit.json").read_text())["workload"])
    bundles = {path.name: path.read_bytes() for path in sorted(folder.glob("*.ragtune"))}
    task = Task(workload, get_executor(device).target(device), 1, device)
    entries = _measure(task, bundles)
    best = min((entry for entry in entries if "seconds" in entry), key=lambda entry: entry["relative"], default=None)
    report: dict[str, Any] = {
        "device": task.target.model,
        "timing": "emulated" if task.target.is_emulated else "measured",
        "best": best and best["name"],
        "speedups": {},
        "candidates": entries,
        "peers": [],
    }
    if best:
        with BenchSession(1, device) as session:
            ours = session.bench_alone(bundles[best["name"]], workload, turns * _SECONDS_A_TURN).contests[-1]
        for peer in ours.peers:
            if peer.seconds:
                report["peers"].append({"name": peer.label, "seconds": peer.seconds})
                report["speedups"][peer.label] = peer.seconds / ours.seconds
            else:
                report["peers"].append({"name": peer.label, "problem": peer.note})
    return report


def _measure(task: Task, bundles: Mapping[str, bytes]) -> list[dict[str, Any]]:
    """The first that is right is the control of the others."""
    entries, control = [], None
    with Measurer() as measurer:
        for name, bundle in bundles.items():
            outcome = measurer.measure(task, bundle, control)
            entry: dict[str, Any] = {"name": name, "schedule": read_bundle(bundle).manifest.libraries[0].schedule}
            if isinstance(outcome, Failure):
                entry["problem"] = outcome.detail
            else:
                control = control or bundle
                entry |= {"seconds": outcome.seconds, "kernel_seconds": outcome.seconds, "relative": outcome.relative}
            print(f"{name}: {entry.get('problem', 'right')}", file=sys.stderr)
            entries.append(entry)
    return entries


def _print(found: dict[str, Any]) -> None:
    print(f"{found['device']}: {found['timing']} microseconds of kernels for a batch")
    for entry in sorted(found["candidates"] + found["peers"], key=lambda entry: entry.get("seconds", float("inf"))):
        result = entry["problem"] if "problem" in entry else f"{entry['seconds'] * 1e6:10.1f}"
        print(f"{entry['name']:32}{result}")
    for name, speedup in found["speedups"].items():
        print(f"{found['best']} runs at {speedup:.2f} times the speed of {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python FOLDER", description="Check and time this folder's CUDA candidates.")
    parser.add_argument("--device", default="cuda:0", help="the GPU [cuda:0]")
    parser.add_argument("--turns", type=int, default=15, help="tenths of a second for the best and its peers [15]")
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    asked = parser.parse_args(sys.argv[2:])
    if asked.turns < 1:
        parser.error("--turns is at least 1")
    try:
        found = run(Path(sys.argv[1]), asked.device, asked.turns)
    except (RagtuneError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    if asked.json:
        print(json.dumps(found))
    else:
        _print(found)
    sys.exit(int(not found["best"] or any("problem" in entry for entry in found["candidates"])))


if __name__ == "__main__":
    main()
