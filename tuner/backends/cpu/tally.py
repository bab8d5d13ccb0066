"""Counting what a plan does on sample batches: operations, traffic, footprints and pieces of work."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tuner.backends import Lengths
from tuner.backends.blocks import Sizes, round_each_up
from tuner.backends.cpu.plan import Plan, Tile
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage
from tuner.ops.ir import SEGMENT, Read

_MOST_SEGMENTS = 256
_LATENCY = 4
_PORTS = 2
_SMALLEST_TASK = 200_000
"""In multiply-adds, as in driver.c."""
_CYCLES = {
    "tile_cycles": 1.0, "tiles": 12.0, "stored": 1.5, "packed": 2.0, "transposed": 4.0, "weighed": 6.0,
    "loop_loads": 0.7, "turns": 1.0, "loops": 6.0, "gathered": 1.0, "pieces": 30.0,
}  # fmt: skip
"""Roughly what one of each costs on any core. The cost model learns where that is wrong."""


class Tally:
    """`sums` are a batch's, in vector operations. `peaks` are the largest sizes, and footprints in bytes."""

    def __init__(self, plan: Plan, threads: int, batches: Sequence[Lengths]) -> None:
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.peaks: defaultdict[str, float] = defaultdict(float)
        self._plan, self._threads = plan, threads
        every = {name: np.concatenate([batch[name] for batch in batches]) for name in plan.program.offsets}
        count = len(next(iter(every.values())))
        segments = {name: sizes[:: math.ceil(count / _MOST_SEGMENTS)].astype(float) for name, sizes in every.items()}
        tokens = {name: np.array([batch[name].sum() for batch in batches], float) for name in every}
        for group in plan.nest.groups:
            self._lengths = tokens if group.over_tokens else segments
            sampled = len(next(iter(self._lengths.values())))
            self._weight = (1 if group.over_tokens else count / len(batches)) / sampled
            self._add_group(plan, group, sampled)

    @property
    def cycles(self) -> float:
        """Of all threads together."""
        return sum(self.sums[name] * cost for name, cost in _CYCLES.items())

    def _add_group(self, whole: Plan, group: Group, count: int) -> None:
        self._plan, self._chosen = whole, np.ones(count, bool)
        chunks, cycles, useful = whole.chunks(group), self.cycles, self.sums["useful"]
        pieces = np.ones(count) * math.prod(np.ceil(self._extent(name) / size) for name, size in chunks.items())
        work = sum((self._volume([*stage.target.dims, *stage.reduced]) for stage in group.stages), np.ones(count))
        self._count("pieces", pieces)
        self._add_intermediates(group, chunks)
        index = whole.length_index(group)
        short = self._extent(index) < whole.short_below if index else ~self._chosen
        for self._plan, self._chosen in ((whole.short or whole, short), (whole, ~short)):
            before = self.sums["useful"]
            for stage in group.stages if self._chosen.any() else ():
                self._add_stage(stage, chunks)
            self.sums["short"] += self.sums["useful"] - before if self._chosen is short else 0
        self._add_balance(work, pieces, self.cycles - cycles, (self.sums["useful"] - useful) * whole.isa.lanes)

    def _add_balance(self, work: Sizes, pieces: Sizes, cycles: float, multiply_adds: float) -> None:
        """Threads end up to a task apart, and a task is no smaller than a piece."""
        threads, wanted = self._threads, self._threads * self._plan.settings.tasks_per_thread
        if threads > 1:
            piece = float((work * work / np.maximum(pieces, 1)).sum() / work.sum() / (work.sum() * self._weight))
            task = min(max(piece, 1 / wanted, _SMALLEST_TASK / max(multiply_adds, 1)), 1)
            self.sums["idle"] += cycles * max(task * threads - 1, task * (threads - 1) / 2)
            self.sums["tasks"] += 1 / task

    def _add_intermediates(self, group: Group, chunks: dict[str, int]) -> None:
        nest = self._plan.nest
        private, held = nest.private(group), 0.0
        for stage in group.stages:
            if stage.target.name in private:
                sizes = (min(self._typical(name), chunks.get(name, math.inf)) for name in stage.target.dims)
                held += 4 * math.prod(sizes)
            elif not nest.symbols.is_argument(stage.target.name):
                self._count("shared", self._volume(stage.target.dims) / self._plan.isa.lanes)
        self._peak(private=held)

    def _extent(self, index: str) -> Sizes:
        if index != SEGMENT and (offsets := self._plan.dims[index].offsets):
            return self._lengths[offsets][self._chosen]
        size = 1 if index == SEGMENT else self._plan.dims[index].size or self._plan.dims[index].typical or 1
        return np.full(int(self._chosen.sum()), float(size))

    def _typical(self, index: str) -> float:
        """The extent that an element finds itself in, which long segments decide."""
        extents = self._extent(index)
        return max(float(extents @ extents / max(extents.sum(), 1)), 1.0)

    def _volume(self, indices: Sequence[str]) -> Sizes:
        return math.prod(map(self._extent, indices), start=np.ones(int(self._chosen.sum())))

    def _count(self, name: str, amounts: Sizes) -> None:
        self.sums[name] += float(amounts.sum()) * self._weight

    def _peak(self, **sizes: float) -> None:
        for name, size in sizes.items():
            self.peaks[name] = max(self.peaks[name], size)

    def _add_stage(self, stage: Stage, chunks: dict[str, int]) -> None:
        if isinstance(stage, Contraction):
            self._add_contraction(stage)
        elif isinstance(stage, SoftmaxContraction):
            self._add_softmax(stage)
        else:
            self._add_loops(stage, chunks)

    def _add_tiles(
        self, tile: Tile, sizes: Sequence[Sizes], blocks: tuple[int, int], step: int, padded: bool, narrows: bool
    ) -> None:
        """`sizes` are repeats, rows, columns and depth. `blocks` cut the rows and the depth."""
        repeats, rows, columns, depth = sizes
        vectors, steps = np.ceil(columns / tile.lanes), np.ceil(depth / tile.arithmetic.depth)
        # The axes are: a whole tile or one of two kinds of short one; a whole block or the last; likewise a panel.
        widths = np.array([np.full_like(vectors, tile.vectors), vectors % tile.vectors])
        panels = np.array([vectors // tile.vectors, widths[1] > 0])
        block = np.array([np.full_like(rows, blocks[0]), rows % blocks[0]])[:, None]
        tall = np.full_like(widths, tile.rows)
        if narrows:
            tall = np.maximum(tall, np.minimum(8, tile.rows * tile.vectors // np.maximum(widths, 1)))
        whole, left = np.divmod(block, tall)
        one = np.ones_like(left)
        if step == 1:
            shared = (left > 0) & (whole > 0)
            heights = [tall * one, np.where(shared, (left + tall) / 2, left), one]
            counts = [whole - shared, 1.0 * (left > 0) + shared, 0 * one]
        else:
            short = np.minimum(round_each_up(left, step), tall) if padded else left // step * step
            heights, counts = [tall * one, short, one], [whole, 1.0 * (short > 0), np.maximum(left - short, 0)]
        height = np.array(heights)
        tiles = np.array(counts) * np.array([rows // blocks[0], np.ones_like(rows)])[:, None] * (panels * repeats)
        sums, turns, visits = height * widths, tiles * steps, tiles * np.ceil(depth / blocks[1])
        self._count("useful", rows * columns * depth * repeats / tile.lanes)
        self._count("issued", sums * turns)
        self._count("wasted", (vectors * tile.lanes - columns) / tile.lanes * rows * steps * repeats)
        self._count("tail", sums * turns * (sums < tile.rows * tile.vectors))
        self._count("stalled", np.maximum(_LATENCY * _PORTS - sums, 0) * turns)
        self._count("loads", (height + widths) * turns)
        self._count("broadcasts", height * turns)
        self._count("steps", turns / self._plan.settings.unroll)
        self._count("tile_cycles", np.maximum(np.maximum(sums, height + widths) / _PORTS, _LATENCY) * turns)
        self._count("tiles", visits)
        self._count("stored", sums * visits)
        self._peak(registers=(tile.rows + 1) * tile.vectors + 1, depth_a_word=tile.arithmetic.depth)
        self.sums["code"] += sum(tile.heights(step, padded)) + tile.rows * tile.vectors * self._plan.settings.unroll

    def _add_contraction(self, stage: Contraction) -> None:
        plan, s, tile = self._plan, self._plan.settings, self._plan.tile(stage)
        indices = (stage.rows.index, stage.columns.index, stage.rows.depth)
        rows, columns, depth = map(self._extent, indices)
        repeats = self._volume([name for name in stage.target.dims if name not in indices])
        padded, block = plan.packs_rows(stage), plan.depth_block(stage)
        self._add_tiles(tile, (repeats, rows, columns, depth), (s.row_block, block), s.tail_step, padded, False)
        left = repeats * rows * depth * np.ceil(columns / plan.column_block) / tile.lanes
        right = repeats * columns * depth * np.ceil(rows / s.row_block) / tile.lanes
        self._count("streamed", (left + right) / tile.arithmetic.depth)
        self._count("packed", left * padded)
        if not plan.prepacks(stage):
            term = stage.columns.term
            in_order = isinstance(term, Read) and plan.nest.step(term, stage.columns.index) == "contiguous"
            self._count("packed" if in_order else "transposed", right)
        self._count("spilled", repeats * rows * columns * (np.ceil(depth / block) - 1).clip(0) / tile.lanes)
        height, width, steps = map(min, map(self._typical, indices), (s.row_block, plan.column_block, block))
        step_bytes = 4 * steps / tile.arithmetic.depth
        # One side of a tile is used again by the next tile, while the other side's block streams past it.
        kept, passing = (tile.width, height) if s.stationary == "rows" else (tile.rows, width)
        self._peak(kept=step_bytes * kept, passing=step_bytes * passing, block=step_bytes * (height + width))
        self._peak(block_rows=height, block_columns=width, block_depth=steps, prepacked=plan.prepacks(stage))
        self._peak(fetches_weights=s.prefetch and plan.prepacks(stage) and s.stationary == "rows", packs_rows=padded)

    def _add_softmax(self, stage: SoftmaxContraction) -> None:
        plan, s, tile = self._plan, self._plan.settings, self._plan.tile(stage)
        indices = (stage.queries.index, stage.keys.index, stage.keys.depth, stage.values.index)
        queries, keys, depth, columns = map(self._extent, indices)
        repeats = self._volume([name for name in stage.target.dims if name not in indices])
        # A condition is taken to be a triangle: a panel skips half the keys, but not those beside its own rows.
        needed = keys / 2 if stage.condition else keys
        scored = np.minimum(keys, np.ceil(needed + tile.width / 2))
        packs_keys, packs_values = plan.packs_rows(stage), plan.packs_values(stage)
        self._add_tiles(tile, (repeats, scored, queries, depth), (s.key_block, 1 << 30), s.tail_step, packs_keys, True)
        self._count("useful", (needed - scored) * queries * depth * repeats / tile.lanes)
        values = (repeats, queries, columns, needed)
        self._add_tiles(plan.value_tile(), values, (tile.width, s.key_block), 1, False, False)
        self._count("weighed", repeats * needed * np.ceil(queries / tile.lanes))
        passes = repeats * keys * np.ceil(queries / s.row_block) / tile.lanes
        self._count("streamed", passes * (depth + columns))
        self._count("packed", passes * (depth * packs_keys + columns * packs_values))
        self._count("transposed", repeats * queries * depth / tile.lanes)
        self._count("spilled", repeats * queries * columns * (np.ceil(needed / s.key_block) - 1).clip(0) / tile.lanes)
        height, block = map(min, map(self._typical, indices), (s.row_block, s.key_block))
        row = 4 * float(depth.mean() + columns.mean())
        self._peak(kept=4 * block * tile.width, passing=block * row, block=row * (block + height))
        self._peak(block_rows=height, block_keys=block, packs_rows=packs_keys, packs_values=packs_values)
        self._peak(masked=stage.condition is not None)

    def _add_loops(self, stage: Loops, chunks: dict[str, int]) -> None:
        plan, s, vector = self._plan, self._plan.settings, self._plan.vector_index(stage)
        lanes = plan.isa.lanes
        repeats = self._volume([name for name in (*stage.target.dims, *stage.reduced) if name != vector])
        length = self._extent(vector) if vector else np.ones_like(repeats)
        size = (plan.dims[vector].size or 2**20) if vector else 1
        wide = max(lanes, min(lanes * s.loop_vectors, min(size, chunks.get(vector or "", size)) // lanes * lanes))
        if s.loop_tail == "pad" and size % wide:
            wide = 1 << (wide.bit_length() - 1) if plan.isa.name == "avx512" else lanes
            turns, masked = np.ceil(length / wide), np.ceil(length / wide) * wide / lanes
            issued = masked
        else:
            masked = np.ceil(length % wide / lanes)
            turns, issued = length // wide + masked, np.ceil(length / lanes)
        steps = [plan.nest.step(read, vector) if vector else "still" for read in stage.reads]
        self._count("useful", repeats * length / lanes)
        self._count("issued", repeats * issued)
        self._count("wasted", repeats * (issued - length / lanes))
        self._count("tail", repeats * masked)
        self._count("loop_loads", repeats * issued * (steps.count("contiguous") + (stage.reduction is None)))
        self._count("gathered", repeats * issued * lanes * steps.count("scattered"))
        self._count("turns", repeats * turns)
        if vector in stage.reduced:
            self._count("loops", repeats * (1 + wide / lanes / 2))  # It ends in a sum across its vectors and lanes.
        elif stage.reduction:
            self._count("loops", turns * self._volume([name for name in stage.target.dims if name != vector]))
            self._count("column_passes", repeats * turns)
            self._peak(lookahead=s.lookahead)
        else:
            self._count("loops", repeats)
        self._peak(loop_vectors=wide / lanes, gathers=any(tensor.index_into for tensor in plan.program.inputs))
        self.sums["code"] += wide / lanes
