"""Anything that can be timed on a batch: a bundle, or a peer's engine in one layout."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from measure import cores, timing
from measure.bench.layouts import BatchLayout, RaggedBatch, as_float32
from measure.bench.peers.engine import Call, Engine
from ragtune.runtime.arrays import Array
from ragtune.runtime.kernel import Kernel

SEED = 7919
"""Far from the seeds that trials and finals draw with."""
_WARMING_CALLS = 12


@dataclass(frozen=True)
class Prepared:
    """An implementation that has a batch in the form that it likes."""

    calls: Sequence[Call]
    join: Callable[[Sequence[Any]], Array]

    def __call__(self) -> list[Any]:
        return [call() for call in self.calls]

    def output(self) -> Array:
        """Flat."""
        return self.join(self())


Implementation = Callable[[RaggedBatch], Prepared]


def interleaved(prepared: Sequence[Sequence[Prepared]], seconds: float, fewest_passes: int) -> list[timing.Timing]:
    """A turn has all the batches, since a library's threads take long to stop spinning after it."""
    effort = timing.Effort(seconds, fewest_passes, turn_seconds=math.inf)
    slow = set[int]()

    def before_turn(number: int) -> None:
        cores.settle()
        if number not in slow and not _warm_up(prepared[number][0]):
            slow.add(number)

    return timing.time_in_turns(prepared, effort, before_turn)


def _warm_up(call: Prepared) -> bool:
    """Whether the call is quick enough to need it.

    Some last-level caches keep data only once it has been read several times. Implementations that share their weights
    would keep them there for each other, and one with a copy of its own would start each turn cold.
    """
    deadline = time.perf_counter() + timing.WARM_BELOW_SECONDS
    for made in range(_WARMING_CALLS):
        call()
        if time.perf_counter() > deadline:
            return made > 0
    return True


def of_kernel(kernel: Kernel) -> Implementation:
    """A plain call, as in a user's program: it checks its arguments and allocates its result."""

    def prepare(batch: RaggedBatch) -> Prepared:
        call = functools.partial(kernel, **batch.arguments)
        return Prepared([call], functools.partial(BatchLayout("packed").join, batch))

    return prepare


def of_engine(engine: Engine, layout: BatchLayout) -> Implementation:
    """Peers are given float32, whatever the operator's dtype. Those that want less convert it, untimed."""

    def prepare(batch: RaggedBatch) -> Prepared:
        arrays = {name: each if each.dtype.kind in "iu" else as_float32(each) for name, each in batch.arrays.items()}
        batch = layout.recut(replace(batch, arrays=arrays))
        return Prepared([engine.prepare(piece) for piece in layout.split(batch)], functools.partial(layout.join, batch))

    return prepare
