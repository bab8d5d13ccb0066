"""Anything that can be timed on a batch: a bundle, or a peer's engine in one layout."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ragtune.runtime.arrays import Array
from ragtune.runtime.kernel import Kernel
from service.bench.layouts import Batch, Layout, as_float32
from service.bench.peers import Call, Engine

WARM_BELOW_SECONDS = 0.02
"""A shorter call is made once untimed first. A longer one fills the caches itself, in a small part of its time."""
_SHORTEST_SAMPLE_SECONDS = 5e-4


@dataclass(frozen=True)
class Prepared:
    """A contestant that has a batch in the form that it likes."""

    calls: Sequence[Call]
    join: Callable[[Sequence[Any]], Array]

    def first_run(self) -> tuple[float, Array]:
        """Seconds, and the output, flat."""
        start = time.perf_counter()
        outputs = [call() for call in self.calls]
        return time.perf_counter() - start, self.join(outputs)

    def seconds(self) -> float:
        first = self._mean_of(1)
        return first if first > WARM_BELOW_SECONDS else self._mean_of(math.ceil(_SHORTEST_SAMPLE_SECONDS / first))

    def _mean_of(self, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            _whole_result = [call() for call in self.calls]
            del _whole_result
        return (time.perf_counter() - start) / repeats


Contestant = Callable[[Batch], Prepared]


def of_kernel(kernel: Kernel) -> Contestant:
    """A plain call, as in a user's program: it checks its arguments and allocates its result."""

    def prepare(batch: Batch) -> Prepared:
        call = functools.partial(kernel, **batch.arguments)
        return Prepared([call], functools.partial(Layout("packed").join, batch))

    return prepare


def of_engine(engine: Engine, layout: Layout) -> Contestant:
    """Peers are given float32, whatever the operator's dtype. Those that want less convert it, untimed."""

    def prepare(batch: Batch) -> Prepared:
        arrays = {name: each if each.dtype.kind in "iu" else as_float32(each) for name, each in batch.arrays.items()}
        batch = layout.recut(replace(batch, arrays=arrays))
        return Prepared([engine.prepare(piece) for piece in layout.split(batch)], functools.partial(layout.join, batch))

    return prepare
