"""What each kernel of a plan does on a batch: its blocks, its useful work, and what padding adds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tuner.backends.blocks import Sizes, round_each_up
from tuner.backends.gpu.nodes import BlockDot, Kernel, SharedLoad, SortedScatter, Team
from tuner.backends.gpu.plan import Plan
from tuner.lowering.algebra import evaluate, is_index_arithmetic
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.stages import Stage
from tuner.lowering.tiles import Loop, Node, TiledStage, find, walk
from tuner.ops.ir import SEGMENT, Expr, Index, Length, free_indices
from tuner.ops.samples import Lengths

_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class KernelWork:
    multiplies: bool
    """Whether it is counted in multiply-adds, or else in elements."""
    blocks: float
    useful: float
    computed: float
    loaded: float
    """Elements that its loops read from the device's memory."""
    turns: float
    """Of all blocks' outer loops, each of which waits at a barrier or for memory."""
    longest: float
    """The most that one block computes."""


def work_of(plan: Plan, lengths: Lengths) -> list[KernelWork]:
    return [_Counter(plan, kernel, lengths).work() for kernel in plan.kernels]


class _Counter:
    """Every array has an entry for each segment."""

    def __init__(self, plan: Plan, kernel: Kernel, lengths: Lengths) -> None:
        self.dims, self.kernel = plan.symbols.dims, kernel
        whole = kernel.group.over_tokens
        self.lengths = {
            name: (each.sum(keepdims=True) if whole else each).astype(float) for name, each in lengths.items()
        }
        self.ones = np.ones(len(next(iter(self.lengths.values()))))
        self.blocks = math.prod((np.ceil(self.extent(i) / size) for i, size in kernel.sizes), start=self.ones)

    def extent(self, index: str) -> Sizes:
        dim = self.dims[index]
        return self.lengths[dim.offsets] if dim.offsets else self.ones * (dim.size or dim.typical or 1)

    def volume(self, indices: Iterable[str]) -> Sizes:
        return math.prod(map(self.extent, indices), start=self.ones)

    def work(self) -> KernelWork:
        if self.kernel.scatter:
            return self._scatter(self.kernel.scatter)
        useful, computed, loaded, turns = sum(map(self._stage, find(self.kernel.body, TiledStage)), np.zeros((4, 1)))
        return KernelWork(
            multiplies=bool(find(self.kernel.body, BlockDot)),
            blocks=float(self.blocks.sum()),
            useful=float(useful.sum()),
            computed=float(computed.sum()),
            loaded=float(loaded.sum()),
            turns=float(turns.sum()),
            longest=float((computed / np.maximum(self.blocks, 1)).max(initial=0)),
        )

    def _scatter(self, node: SortedScatter) -> KernelWork:
        """Each pass of the sort moves every entry. How many terms meet in one place depends on the data."""
        threads, terms = self.kernel.threads, float(self.volume(node.stage.indices).sum())
        entries = float(self.volume(node.entry_indices).sum())
        moved = entries * (1 + math.ceil(math.log2(max(entries / threads, 1))))
        blocks = math.ceil(terms / node.width / threads)
        return KernelWork(
            multiplies=False,
            blocks=blocks,
            useful=terms,
            computed=blocks * threads * node.width + moved,
            loaded=terms * len(set(node.stage.reads)) + moved,
            turns=blocks + moved / threads,
            longest=threads * node.width if blocks else 0,
        )

    def _stage(self, tiled: TiledStage) -> Sizes:
        """Four rows: what is useful, computed and loaded, and the turns."""
        teams = find(tiled.body, Team)
        return np.array(self._loops(tiled.stage, teams[0]) if teams else self._tiles(tiled.body))

    def _loops(self, stage: Stage, team: Team) -> list[Sizes]:
        chunks, threads = self.kernel.chunks, self.kernel.threads
        piece = self.volume(i for i in stage.target.dims if i in stage.indices and i not in chunks) * math.prod(
            chunks.values()
        )
        steps = np.ceil(self.volume(stage.reduced) / (team.size * team.width / team.results))
        turns = self.blocks * np.ceil(piece / team.results / (threads / team.size)) * steps
        useful = self.volume(stage.indices)
        if any(self.dims[index].upto for index in stage.target.dims):
            useful = useful / 2
        return [useful, turns * threads * team.width, useful * len(set(stage.reads)), turns]

    def _tiles(self, nodes: Sequence[Node]) -> list[Sizes]:
        (row, rows), *outer, _ = self.kernel.sizes
        loops = find(nodes, Loop)
        turns, needed = {}, {}
        for loop in loops:
            turns[loop.index] = self._steps(loop.condition, loop.index, row, rows, loop.block) / loop.block
            needed[loop.index] = self._steps(loop.condition, loop.index, row, 1, 1)
        all_rows = self.volume([row, *(index for index, _ in outer)])
        useful, computed, loaded = np.zeros((3, len(self.ones)))
        for node, around in walk(nodes):
            runs = math.prod((turns[loop.index] for loop in around if isinstance(loop, Loop)), start=self.blocks)
            if isinstance(node, BlockDot):
                columns, depth = (needed.get(i, self.extent(i)) for i in (node.columns.index, node.columns.depth))
                useful += all_rows * columns * depth
                computed += runs * node.tile.rows * node.tile.columns * node.depth
            elif isinstance(node, SharedLoad) and around:
                loaded += runs * node.count * node.depth
        return [useful, computed, loaded, self.blocks * turns[loops[0].index]]

    def _steps(self, condition: Expr | None, step: str, row: str, rows: int, block: int) -> Sizes:
        """The mean length of a tile's band, over a sample of tiles. A condition that is not on positions saves none."""
        extent = self.extent(step)
        if (
            condition is None
            or not is_index_arithmetic(condition)
            or not free_indices(condition) <= {row, step, SEGMENT}
        ):
            return round_each_up(extent, block)
        height = self.extent(row)[:, None]
        first = np.floor((np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * np.ceil(height / rows)) * rows
        values: dict[Expr, object] = {Length(name): self.extent(name)[:, None] for name in self.dims}
        values |= {FIRST_ROW: first, LAST_ROW: np.minimum(first + rows, height) - 1, START: 0, STOP: extent[:, None]}
        values[Index(SEGMENT)], band = np.arange(len(extent))[:, None], band_of(condition, step, row)
        with np.errstate(all="ignore"):
            start, stop = (np.nan_to_num(evaluate(edge, values) + 0 * first) for edge in (band.start, band.stop))
        steps: Sizes = np.maximum(round_each_up(stop, block) - start // block * block, 0).mean(axis=1)
        return steps
