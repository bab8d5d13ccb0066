"""What each kernel of a plan does on a batch: its blocks, its useful work, and what padding adds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tuner.backends import Lengths
from tuner.backends.blocks import Sizes, round_each_up
from tuner.backends.gpu.plan import Kernel, Plan
from tuner.lowering.algebra import evaluate, reads
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.ops.ir import SEGMENT, Expr, Index, Length, free_indices

_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Work:
    multiplies: bool
    """Whether it is counted in multiply-adds, or else in elements."""
    blocks: float
    useful: float
    computed: float
    loaded: float
    """Elements read from the device's memory."""
    turns: float
    """Of all blocks' outer loops, each of which waits at a barrier or for memory."""
    longest: float
    """The most that one block computes."""


def work_of(plan: Plan, lengths: Lengths) -> list[Work]:
    return [_Counter(plan, kernel, lengths).work() for kernel in plan.kernels]


class _Counter:
    """Every array has an entry for each segment."""

    def __init__(self, plan: Plan, kernel: Kernel, lengths: Lengths) -> None:
        self.plan, self.kernel = plan, kernel
        whole = kernel.group.over_tokens
        self.lengths = {
            name: (each.sum(keepdims=True) if whole else each).astype(float) for name, each in lengths.items()
        }
        self.ones = np.ones(len(next(iter(self.lengths.values()))))
        self.blocks = math.prod((np.ceil(self.extent(i) / size) for i, size in kernel.chunks.items()), start=self.ones)

    def extent(self, index: str) -> Sizes:
        dim = self.plan.dims[index]
        return self.lengths[dim.offsets] if dim.offsets else self.ones * (dim.size or dim.typical or 1)

    def volume(self, indices: Iterable[str]) -> Sizes:
        return math.prod(map(self.extent, indices), start=self.ones)

    def work(self) -> Work:
        stage = self.kernel.group.stages[0]
        useful, computed, loaded, turns = self._loops() if isinstance(stage, Loops) else self._tiles(stage)
        longest = float((computed / np.maximum(self.blocks, 1)).max(initial=0))
        sums = (float(each.sum()) for each in (self.blocks, useful, computed, loaded, turns))
        return Work(not isinstance(stage, Loops), *sums, longest)  # type: ignore[call-arg]

    def _loops(self) -> tuple[Sizes, ...]:
        totals = np.zeros((4, len(self.ones)))
        for stage in self.kernel.group.stages:
            assert isinstance(stage, Loops)
            team, chunks, threads = self.plan.team(stage, self.kernel.chunks), self.kernel.chunks, self.kernel.threads
            piece = self.volume(i for i in stage.target.dims if i not in chunks) * math.prod(chunks.values())
            steps = np.ceil(self.volume(stage.reduced) / (team.size * team.width / team.results))
            turns = self.blocks * np.ceil(piece / team.results / (threads / team.size)) * steps
            useful = self.volume((*stage.target.dims, *stage.reduced))
            useful = useful / (2 if any(self.plan.dims[index].upto for index in stage.target.dims) else 1)
            totals += [useful, turns * threads * team.width, useful * len(set(stage.reads)), turns]
        return tuple(totals)

    def _tiles(self, stage: Contraction | SoftmaxContraction) -> tuple[Sizes, ...]:
        if isinstance(stage, Contraction):
            product = self.plan.product(stage)
            row, step, block, tile = stage.rows.index, stage.rows.depth, product.rows.depth, product.tile
            wanted, done, read = self.ones, self.ones * tile.columns, self.ones * (tile.rows + tile.columns)
        else:
            scores, mixing = self.plan.scores(stage), self.plan.mixing(stage)
            row, step, block, tile = stage.queries.index, stage.keys.index, scores.tile.columns, mixing.tile
            depth = self.extent(stage.keys.depth)
            wanted, done = (
                1 + depth / self.extent(stage.values.index),
                round_each_up(depth, scores.rows.depth) + tile.columns,
            )
            read = done + (0 if self.plan.holds_queries(stage) else depth * tile.rows / block)
        needed = self._steps(stage.condition, step, row, 1, 1)
        taken = self.blocks * self._steps(stage.condition, step, row, tile.rows, block)
        return self.volume(stage.target.dims) * needed * wanted, taken * tile.rows * done, taken * read, taken / block

    def _steps(self, condition: Expr | None, step: str, row: str, rows: int, block: int) -> Sizes:
        """The mean length of a tile's band, over a sample of tiles. A condition that is not on positions saves none."""
        extent = self.extent(step)
        if condition is None or reads(condition) or not free_indices(condition) <= {row, step, SEGMENT}:
            return round_each_up(extent, block)
        height = self.extent(row)[:, None]
        first = np.floor((np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * np.ceil(height / rows)) * rows
        values: dict[Expr, object] = {Length(name): self.extent(name)[:, None] for name in self.plan.dims}
        values |= {FIRST_ROW: first, LAST_ROW: np.minimum(first + rows, height) - 1, START: 0, STOP: extent[:, None]}
        values[Index(SEGMENT)], band = np.arange(len(extent))[:, None], band_of(condition, step, row)
        with np.errstate(all="ignore"):
            start, stop = (np.nan_to_num(evaluate(edge, values) + 0 * first) for edge in (band.start, band.stop))
        steps: Sizes = np.maximum(round_each_up(stop, block) - start // block * block, 0).mean(axis=1)
        return steps
