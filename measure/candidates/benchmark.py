"""`python FOLDER`: check each candidate, then time the right ones in turns with PyTorch. This needs CuPy and PyTorch.

A candidate is checked in a process of its own, since a fault leaves a CUDA context unusable.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from measure.candidates.cases import StoredCase, as_float32, read_cases
from measure.timing import Effort, SelfTimed, time_in_turns
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arguments import ArgumentLayout
from ragtune.runtime.executors.gpu.device import CUDA, ITEM_BYTES, GpuDevice, GpuTensor, Queue
from ragtune.runtime.executors.gpu.plan import GpuImage
from ragtune.runtime.executors.gpu.runner import GpuCall, GpuRunner

_GUARD_BYTES = 4096
_CHECK_SECONDS = 300
_CALLS_A_TURN = 10
_UNSET = {"skip": None, "pages": None, "bits": None, "updated": False}
"""A manifest leaves these out of an argument, and CUDA takes no operator that sets them."""


@dataclass
class Entry:
    name: str
    schedule: dict[str, Any] | None = None
    problem: str | None = None
    seconds: float | None = None
    """Of a whole call from Python, for a batch."""
    kernel_seconds: float | None = None
    calls: Sequence[Callable[[], object]] = field(default=(), repr=False)


class CudaCandidate:
    def __init__(self, path: Path, device: GpuDevice) -> None:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"), object_hook=lambda fields: SimpleNamespace(**fields))
            image = GpuImage.from_bytes(archive.read(f"lib/{manifest.libraries[0].digest}.json"))
        self.signature, self.schedule = manifest.signature, vars(manifest.libraries[0].schedule)
        self.signature.named_sizes = ()
        for argument in (*self.signature.inputs, *self.signature.outputs):
            vars(argument).update(_UNSET)
        self.runner = GpuRunner(self.signature, image, device)

    def upload(self, queue: Queue, case: StoredCase) -> dict[str, GpuTensor]:
        inputs = {
            each.name: replace(queue.upload(case.arrays[each.name]), dtype=each.dtype) for each in self.signature.inputs
        }
        return inputs | {name: queue.upload(case.arrays[name]) for name in self.signature.offsets}

    def prepare(self, queue: Queue, case: StoredCase, tensors: dict[str, GpuTensor], *outs: GpuTensor) -> GpuCall:
        """Offsets stay on the device, as the peers' do, if the operator allows it."""
        inputs = {each.name: tensors[each.name] for each in self.signature.inputs}
        offsets = {
            name: (tensors if self.runner.takes_unread(name) else case.arrays)[name] for name in self.signature.offsets
        }
        batch = self.runner.batch(offsets, {name: tensor.shape for name, tensor in inputs.items()})
        return self.runner.prepare(queue, batch, inputs, offsets, *outs)

    def problem(self, queue: Queue, case: StoredCase) -> str | None:
        tensors, output = self.upload(queue, case), self.signature.outputs[0]
        batch = self.runner.batch(case.arrays, {name: values.shape for name, values in case.arrays.items()})
        shape = ArgumentLayout(output, self.signature).shape(batch)
        memory = np.full(int(np.prod(shape)) * ITEM_BYTES[output.dtype] + 2 * _GUARD_BYTES, 0xFF, np.uint8)
        block = queue.upload(memory)
        self.prepare(queue, case, tensors, queue.window(block, _GUARD_BYTES, shape, output.dtype)).enqueue()
        queue.download(block, memory)
        if min(memory[:_GUARD_BYTES].min(), memory[-_GUARD_BYTES:].min()) != 0xFF:
            return "it wrote outside its output"
        return case.problem(as_float32(memory[_GUARD_BYTES:-_GUARD_BYTES], output.dtype))


def _checked(folder: Path, path: Path, device: str) -> Entry:
    command = [sys.executable, str(folder), f"--device={device}", f"--check={path.name}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        return Entry(path.name, problem=f"it did not finish in {_CHECK_SECONDS} s")
    said = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
    return Entry(path.name, problem=said if done.returncode else None)


def peer_entries(cases: Sequence[StoredCase], device: str) -> list[Entry]:
    try:
        from measure.candidates import peers
    except ImportError as error:
        return [Entry("PyTorch", problem=str(error))]
    entries = []
    for name, peer in peers.peers_of(cases[0].operator).items():
        entries.append(entry := Entry(name))
        try:
            prepared = [peer(case.operator, peers.tensors_of(case, device)) for case in cases]
            results = [finish(call()).float().cpu().numpy() for call, finish in prepared]
            entry.problem = next(filter(None, map(StoredCase.problem, cases, results)), None)
            entry.calls = [call for call, _ in prepared]
        except Exception as error:  # PyTorch has no one way to say that it lacks a kernel
            entry.problem = f"it does not run here: {(str(error).strip() or repr(error)).splitlines()[0]}"
    return entries


def _time(entries: Sequence[Entry], turns: int) -> None:
    for call in (call for entry in entries for call in entry.calls):
        call()  # The first may compile, or allocate.
    calls = [[_timed_by_events(entry.calls)] for entry in entries]
    for entry, found in zip(entries, time_in_turns(calls, Effort(0.0, turns)) if calls else [], strict=True):
        entry.seconds = found.seconds


def _timed_by_events(calls: Sequence[Callable[[], object]]) -> SelfTimed:
    """The mean of these calls, by events on the default stream, which CuPy and PyTorch share."""
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def seconds() -> float:
        start.record()
        for call in [*calls] * _CALLS_A_TURN:
            call()
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3 / _CALLS_A_TURN / len(calls)

    return SelfTimed(seconds)


def run(folder: Path, name: str, turns: int) -> dict[str, Any]:
    device, paths = CUDA.open(name), sorted(folder.glob("*.ragtune"))
    ours = []
    for path in paths:
        ours.append(_checked(folder, path, name))
        print(f"{path.name}: {ours[-1].problem or 'right'}", file=sys.stderr)
    cases = [case for case in read_cases(folder) if case.timed]
    tensors: list[dict[str, GpuTensor]] = []
    for entry in (entry for entry in ours if not entry.problem):
        candidate = CudaCandidate(folder / entry.name, device)
        with device.queue(device.stream) as queue:
            tensors = tensors or [candidate.upload(queue, case) for case in cases]
            timers = [SelfTimed(candidate.prepare(queue, *pair).timer()) for pair in zip(cases, tensors, strict=True)]
            entry.kernel_seconds = time_in_turns([timers], Effort(0.0, turns))[0].seconds
        entry.schedule = candidate.schedule
        entry.calls = [_whole_call(device, candidate, *pair) for pair in zip(cases, tensors, strict=True)]
    theirs = peer_entries(cases, name)
    with device.queue():
        _time([entry for entry in (*ours, *theirs) if not entry.problem], turns)
    best = min((entry for entry in ours if entry.seconds), key=lambda entry: entry.seconds or 0, default=None)

    def described(entry: Entry) -> dict[str, Any]:
        return {key: value for key, value in vars(entry).items() if key != "calls" and value is not None}

    speedups = {peer.name: peer.seconds / best.seconds for peer in theirs if peer.seconds and best and best.seconds}
    found = {"device": device.facts.name, "best": best and best.name, "speedups": speedups}
    return found | {"candidates": list(map(described, ours)), "peers": list(map(described, theirs))}


def _whole_call(
    device: GpuDevice, candidate: CudaCandidate, case: StoredCase, tensors: dict[str, GpuTensor]
) -> Callable[[], None]:
    def call() -> None:
        with device.queue() as queue:
            candidate.prepare(queue, case, tensors).enqueue()

    return call


def _print(found: dict[str, Any]) -> None:
    print(f"{found['device']}: microseconds for a batch\n{'':32}{'a call':>10}{'kernels':>10}")
    for entry in sorted(found["candidates"] + found["peers"], key=lambda entry: entry.get("seconds", float("inf"))):
        times = "".join(f"{entry[key] * 1e6:10.1f}" for key in ("seconds", "kernel_seconds") if key in entry)
        print(f"{entry['name']:32}{entry.get('problem', times)}")
    for name, speedup in found["speedups"].items():
        print(f"{found['best']} runs at {speedup:.2f} times the speed of {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python FOLDER", description="Check and time this folder's CUDA candidates.")
    parser.add_argument("--device", default="cuda:0", help="the GPU [cuda:0]")
    parser.add_argument("--turns", type=int, default=15, help="how often each is timed [15]")
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.add_argument("--check", metavar="BUNDLE", help="only check this one")
    asked, folder = parser.parse_args(), Path(__file__).resolve().parents[2]
    if asked.turns < 1:
        parser.error("--turns is at least 1")
    try:
        if asked.check:
            device = CUDA.open(asked.device)
            candidate = CudaCandidate(folder / asked.check, device)
            with device.queue() as queue:
                sys.exit(next(filter(None, (candidate.problem(queue, case) for case in read_cases(folder))), None))
        found = run(folder, asked.device, asked.turns)
    except (RagtuneError, OSError, zipfile.BadZipFile) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    if asked.json:
        print(json.dumps(found))
    else:
        _print(found)
    sys.exit(int(not found["best"] or any("problem" in entry for entry in found["candidates"])))
