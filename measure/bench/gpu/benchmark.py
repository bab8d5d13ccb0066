"""Timing a bundle on a GPU in turns with PyTorch."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from measure import timing
from measure.bench.results import Comparison, Entry, Report
from ragtune.errors import RagtuneError
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.device import generation_of, repeated_timer

_FEWEST_PASSES, _ENOUGH_NOISE = 5, 0.002
_WARMING_CALLS = 3


@dataclass
class TimedPeer:
    entry: Entry
    calls: list[timing.Call] = field(default_factory=list)
    """One for each batch, unless it is not to be timed."""


class GpuBenchmark:
    """PyTorch runs on the same device if that is NVIDIA's, and otherwise on the CPU."""

    def __init__(self, device: str) -> None:
        self.target = get_executor(device).target(device)
        self.has_peers = importlib.util.find_spec("torch") is not None
        self.notes = [] if self.has_peers else ["Not installed: pytorch. pip install 'ragtune[bench]' adds it."]
        self.peer_device, self.shares_device = "cpu", False
        if self.has_peers:
            import torch

            torch.set_grad_enabled(False)
            if generation_of(self.target.isa) and not self.target.is_emulated and torch.cuda.is_available():
                self.peer_device, self.shares_device = device, True
                torch.cuda.set_device(int(device.partition(":")[2] or 0))
            elif not self.target.is_emulated:
                self.notes.append(f"PyTorch has no way to use {device} here, so it ran on the CPU.")

    @contextlib.contextmanager
    def adding(self, timed_peers: list[TimedPeer], layout: str) -> Iterator[TimedPeer]:
        """A peer that cannot run here stays in the table, with the reason."""
        timed_peer = TimedPeer(Entry(library="pytorch", layout=layout))
        timed_peers.append(timed_peer)
        try:
            yield timed_peer
        except RagtuneError:
            raise
        except Exception as error:  # PyTorch has no one way to say that it lacks a kernel.
            timed_peer.calls = []
            timed_peer.entry.note = f"it does not run here: {(str(error).strip() or repr(error)).splitlines()[0]}"

    def time_too(self, timed_peer: TimedPeer, call: Callable[[], object]) -> None:
        if self.target.is_emulated:
            timed_peer.entry.note = "it agrees, and is not ranked against an emulated time"
        elif not self.shares_device:
            timed_peer.calls.append(call)
        else:
            try:
                timed_peer.calls.append(
                    timing.SelfTimed(repeated_timer(lambda repeats: _by_events(_graph_of(call, repeats))))
                )
            except RuntimeError:
                timed_peer.entry.variant = "with no CUDA graph, which it cannot be captured in"
                timed_peer.calls.append(timing.SelfTimed(_by_events(call)))

    def run(
        self, size: int, ours: Sequence[Sequence[timing.Call]], timed_peers: Sequence[TimedPeer], seconds: float
    ) -> Comparison:
        """`ours` has the bundle's calls, and then any of the default schedule."""
        timed = [timed_peer for timed_peer in timed_peers if timed_peer.calls]
        effort = timing.ONCE if self.target.is_emulated else timing.Effort(seconds, _FEWEST_PASSES, _ENOUGH_NOISE)
        times = timing.time_in_turns([*ours, *(timed_peer.calls for timed_peer in timed)], effort)
        for timed_peer, found in zip(timed, times[len(ours) :], strict=True):
            timed_peer.entry.seconds, timed_peer.entry.timing = found.seconds, "interleaved"
        return Comparison(
            batch_size=size,
            batches=len(ours[0]),
            passes=times[0].passes,
            seconds=times[0].seconds,
            default_seconds=times[1].seconds if len(ours) > 1 else None,
            peers=sorted(
                (timed_peer.entry for timed_peer in timed_peers), key=lambda entry: entry.seconds or float("inf")
            ),
        )

    def report(self, operator: dict[str, Any], schedule: dict[str, Any], comparisons: Sequence[Comparison]) -> Report:
        return Report(
            operator=operator,
            device_class=self.target.device_class,
            threads=1,
            schedule=schedule,
            versions={"pytorch": importlib.metadata.version("torch")} if self.has_peers else {},
            notes=["Only kernels are timed: the inputs are on the device, and the results stay there.", *self.notes],
            contests=list(comparisons),
            timing="emulated" if self.target.is_emulated else "measured",
        )


def _graph_of(call: Callable[[], object], repeats: int) -> Callable[[], object]:
    """The function keeps the call alive, and with it the tensors that the graph reads."""
    import torch

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARMING_CALLS):
            call()
    side.synchronize()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(repeats):
            call()
    return lambda kept=call: graph.replay()  # type: ignore[misc]


def _by_events(call: Callable[[], object]) -> Callable[[], float]:
    """As a bundle's kernels are timed: behind a run that warms up."""
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds() -> float:
        call()
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return seconds
