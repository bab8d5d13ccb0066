"""Anything that can be timed on a batch: a bundle, or a peer's engine in one layout."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from measure import cores, timing
from measure.bench.agreement import Results
from measure.bench.layouts import BatchLayout, RaggedBatch, for_peers
from measure.bench.peers.engine import Call, Engine
from ragtune.runtime.kernel import Kernel

SEED = 7919
"""Far from the seeds that trials and finals draw with."""
_WARMING_CALLS = 12


@dataclass(frozen=True)
class Prepared:
    """An implementation that has a batch in the form that it likes."""

    calls: Sequence[Call]
    join: Callable[[Sequence[Any]], Results]

    def __call__(self) -> list[Any]:
        return [call() for call in self.calls]

    def output(self) -> Results:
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
    """A plain call, as in a user's program: it checks its arguments and allocates its result.

    A result that is written in place belongs to the caller, so each call is then given the same arrays.
    """
    updates = any(output.updated for output in kernel.manifest.signature.outputs)

    def prepare(batch: RaggedBatch) -> Prepared:
        call = functools.partial(kernel, **batch.arguments)
        if updates:
            call = functools.partial(call, out=call())
        return Prepared([call], functools.partial(BatchLayout("packed").join, batch))

    return prepare


def of_engine(engine: Engine, layout: BatchLayout) -> Implementation:
    def prepare(batch: RaggedBatch) -> Prepared:
        batch = layout.recut(replace(batch, arrays=for_peers(batch.arrays)))
        return Prepared([engine.prepare(piece) for piece in layout.split(batch)], functools.partial(layout.join, batch))

    return prepare
