"""The least time that a kernel's batches could take on this machine, by its arithmetic or by its memory.

    roof = roofline_of(ragtune.load("linear.ragtune", threads=2), workload.draw(32, 8, 0))
    peak_share = roof.share_of(measured_seconds)

It loads the compiler, so call it in a process without PyTorch. It reserves its own cores, so hold none.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from measure import cores
from measure.bandwidth import bandwidth
from measure.timing import seconds_of
from measure.traffic import moved_bytes, weight_bytes
from ragtune.operators import Operator
from ragtune.runtime.arrays import Array
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.backends.base import Backend, PeakLoop
from tuner.ops import program_of
from tuner.ops.samples import Lengths
from tuner.space import Schedule

_PEAK_PASSES = 12
_FOOTPRINTS_AN_OCTAVE = 3
_peak_loops: dict[tuple[Target, str], PeakLoop] = {}


@dataclass(frozen=True)
class Roofline:
    """Each time is the mean for a batch."""

    seconds: float
    """For each batch, the longer of the next two."""
    arithmetic_seconds: float
    """The plan's useful multiply-adds, with every thread at the peak. Plain loops count for nothing."""
    memory_seconds: float
    """The bytes that must move, at the bandwidth of these threads on data of that size."""
    peaks: dict[str, float]
    """Multiply-adds a second of one core, for each arithmetic in use."""

    @property
    def bound(self) -> Literal["arithmetic", "memory"]:
        return "arithmetic" if self.arithmetic_seconds > self.memory_seconds else "memory"

    def share_of(self, seconds: float) -> float:
        """At most 1: a kernel that beats the measured rates shows that the device can do better than they say."""
        return min(self.seconds / seconds, 1.0)


@dataclass(frozen=True)
class Calls:
    """A kernel, and how often a batch calls it."""

    operator: Operator
    library: Library
    count: int = 1


def has_roofline(target: Target) -> bool:
    """Whether its back end measures a peak. Those that do run on the host's cores, whose bandwidth is measured here."""
    return type(get_backend(target.backend)).peak_loop is not Backend.peak_loop


def roofline_of(kernel: Kernel, batches: Sequence[Lengths]) -> Roofline:
    """Of a kernel that is loaded on this machine's CPU."""
    return roofline(kernel.manifest.operator, kernel.library, kernel.threads, batches)


def roofline(
    operator: Operator,
    library: Library,
    threads: int,
    batches: Sequence[Lengths],
    weights: Sequence[float] | None = None,
) -> Roofline:
    """`weights` has each batch's part in the mean."""
    footprints = [moved_bytes(program_of(operator), batch) for batch in batches]
    return _measure([Calls(operator, library)], footprints, threads, batches, weights)


def model_roofline(
    kernels: Sequence[Calls], threads: int, batches: Sequence[Lengths], weights: Sequence[float] | None = None
) -> Roofline:
    """Only a model's weights must move, since what passes between its kernels can stay in cache."""
    footprints = [
        sum(each.count * weight_bytes(program_of(each.operator), batch) for each in kernels) for batch in batches
    ]
    return _measure(kernels, footprints, threads, batches, weights)


def _measure(
    kernels: Sequence[Calls],
    footprints: Sequence[float],
    threads: int,
    batches: Sequence[Lengths],
    weights: Sequence[float] | None,
) -> Roofline:
    loops: dict[str, PeakLoop] = {}
    multiply_adds: dict[str, Array] = defaultdict(lambda: np.zeros(len(batches)))
    for each in kernels:
        operator, target, backend = each.operator, each.library.target, get_backend(each.library.target.backend)
        schedule = backend.space(operator, target, each.library.threads).parse(Schedule(each.library.schedule))
        for number, batch in enumerate(batches):
            for work in backend.work(operator, schedule, target, [batch]):
                if work.arithmetic:
                    multiply_adds[work.arithmetic][number] += each.count * work.useful
                    loops[work.arithmetic] = _peak_loop(operator, schedule, target, work.arithmetic)
    with cores.reserve(threads) as cpus:
        peaks = _peaks(loops)
        rate_at = functools.cache(functools.partial(bandwidth, cpus=cpus))
        memory = np.array([footprint / rate_at(_rounded_down(footprint)) for footprint in footprints])
    arithmetic = sum((multiply_adds[name] / peak / threads for name, peak in peaks.items()), np.zeros(len(batches)))
    means = np.average([np.maximum(arithmetic, memory), arithmetic, memory], axis=1, weights=weights)
    return Roofline(float(means[0]), float(means[1]), float(means[2]), peaks)


def _peak_loop(operator: Operator, schedule: Schedule, target: Target, arithmetic: str) -> PeakLoop:
    if (target, arithmetic) not in _peak_loops:
        loop = get_backend(target.backend).peak_loop(operator, schedule, target, arithmetic)
        assert loop, f"the {target.backend} back end measures no peak"
        _peak_loops[target, arithmetic] = loop
    return _peak_loops[target, arithmetic]


def _peaks(loops: Mapping[str, PeakLoop]) -> dict[str, float]:
    """The fastest pass, since a peak is what the core does when nothing interferes."""
    return {name: work / min(seconds_of(call) for _ in range(_PEAK_PASSES)) for name, (call, work) in loops.items()}


def _rounded_down(footprint: float) -> float:
    """Batches of about one size share a measurement. Less data is never slower to move, so the roof stays a roof."""
    return float(2 ** (math.floor(math.log2(max(footprint, 1)) * _FOOTPRINTS_AN_OCTAVE) / _FOOTPRINTS_AN_OCTAVE))
