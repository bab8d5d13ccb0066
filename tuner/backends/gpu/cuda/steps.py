"""The loop over the steps of a reduction or a rank, for a tile of results."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tuner.backends.gpu.cuda.nodes import Kernel
from tuner.backends.gpu.cuda.scope import Scope
from tuner.lowering.tiles import Loop
from tuner.ops.ir import free_indices


class Steps:
    def __init__(self, scope: Scope, loop: Loop, axis: int, results: Sequence[str], kernel: Kernel) -> None:
        self.scope, self.axis, self._loop, self._part = scope, axis, loop, kernel.part and kernel.part[0]
        self.results = scope.shape(index for index in results if index in scope.indices) or (1,) * scope.rank
        self.shape = (*self.results[:axis], loop.block, *self.results[axis + 1 :])

    @contextmanager
    def each(self) -> Iterator[Scope]:
        """The scope has a block of steps. A condition saves blocks if at most one of its other indices has lanes."""
        scope, loop = self.scope, self._loop
        if (scope.segment.symbols.dims[loop.index].size or math.inf) <= loop.block and not self._part:
            yield scope.over(loop.index, loop.block, self.axis, 0)
            return
        others = free_indices(loop.condition) - {loop.index} if loop.condition else ()
        moving = [index for index in others if scope.indices[index].shape]
        row = moving[0] if len(moving) == 1 else None
        start = scope.at({row: scope.places[row].first}) if row else scope
        banded = loop if len(moving) < 2 else Loop(loop.index, loop.block)
        span = start.span(banded, row, max(scope.indices[row].shape) if row else 1, self._part)
        with scope.code.loop(*span, loop.block) as first:
            yield scope.over(loop.index, loop.block, self.axis, first)
