"""What each kernel of a plan does on a batch: its blocks, its useful work, and what padding adds."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ragtune.runtime.target import Target
from tuner.backends.blocks import Sizes, round_each_up
from tuner.backends.gpu.nodes import BlockLoad, BlockProduct, GpuKernel, SortedScatter
from tuner.backends.gpu.plan import Kernel, Plan
from tuner.lowering.algebra import evaluate, is_index_arithmetic
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.stages import Stage
from tuner.lowering.tiles import Loop, Node, TiledStage, find, walk
from tuner.ops.ir import SEGMENT, Expr, Index, Length, free_indices
from tuner.ops.samples import Lengths

_SAMPLED_ROWS = 16
_MOST_SEGMENTS = 512
_REGISTER_FILE, RESIDENT_THREADS = 1 << 16, 2048
"""Of one multiprocessor, on every NVIDIA GPU for servers. Elsewhere the occupancy is only a guide."""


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


class Counter(ABC):
    """Every array has an entry for each segment."""

    def __init__(self, plan: Plan[GpuKernel], kernel: GpuKernel, lengths: Lengths) -> None:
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
        useful, computed, loaded, turns = (each / self.kernel.parts for each in (useful, computed, loaded, turns))
        return KernelWork(
            multiplies=bool(find(self.kernel.body, BlockProduct)),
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
        return np.array(self._tiles(tiled.body) if find(tiled.body, BlockProduct) else self.loops(tiled))

    @abstractmethod
    def loops(self, tiled: TiledStage) -> list[Sizes]:
        """As `_stage`, for plain loops or a rank."""

    def useful(self, stage: Stage) -> Sizes:
        return self.volume(stage.indices) / (2 if any(self.dims[index].upto for index in stage.target.dims) else 1)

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
            if isinstance(node, BlockProduct):
                columns, depth = (needed.get(i, self.extent(i)) for i in (node.columns.index, node.columns.depth))
                useful += all_rows * columns * depth
                computed += runs * node.height * node.width * node.depth
            elif isinstance(node, BlockLoad) and around:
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


def work_features(
    plan: Plan[Kernel], counter: type[Counter], batches: Sequence[Lengths]
) -> tuple[dict[str, float], Kernel]:
    """The cost model's features that any GPU has, and the kernel that computes the most."""
    samples = [{name: each[:_MOST_SEGMENTS] for name, each in lengths.items()} for lengths in batches]
    by_kernel = [[counter(plan, kernel, lengths).work() for lengths in samples] for kernel in plan.kernels]

    def total(name: str) -> float:
        return max(sum(getattr(work, name) for works in by_kernel for work in works) / len(samples), 1.0)

    features = {
        "log_work": math.log2(total("useful")),
        "log_blocks": math.log2(total("blocks")),
        "log_turns": math.log2(total("turns")),
        "issued_share": total("computed") / total("useful"),
        "loaded_share": total("loaded") / total("useful"),
        "longest_block_share": total("longest") / total("computed"),
        "launches": len(plan.kernels) + 2 * len(plan.scatters) + plan.has_prelude,
        "sorts": plan.sorts,
        "over_tokens": any(each.group.over_tokens for each in plan.kernels),
    }
    heaviest, _ = max(zip(plan.kernels, by_kernel, strict=True), key=lambda pair: sum(w.computed for w in pair[1]))
    return features, heaviest


def resident_blocks(threads: int, registers: int, shared_bytes: int, target: Target) -> int:
    """How many fit on one multiprocessor at once."""
    by_memory = target.shared_bytes // max(shared_bytes, 1)
    return min(RESIDENT_THREADS // threads, _REGISTER_FILE // (threads * registers), by_memory)
