"""Counting from a plan's tile IR what it does on sample batches: operations, traffic, footprints and pieces of work."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tuner.backends.blocks import Sizes, round_each_up
from tuner.backends.cpu.lanes import short_stride
from tuner.backends.cpu.loop_tiling import VECTOR_PIECE
from tuner.backends.cpu.nodes import (
    BlockLoad,
    Jam,
    NarrowRows,
    QuantisedLoad,
    RankLoop,
    RowsLoad,
    ScatterLoop,
    SegmentsInLanes,
    TileDot,
    VectorLoop,
    VectorReduction,
    vectors_of,
)
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.tiny_segments import shape_of
from tuner.lowering.guards import chosen
from tuner.lowering.nest import Group
from tuner.lowering.routes import route_lengths
from tuner.lowering.stages import Contraction, Loops, Scan, SoftmaxContraction, Stage
from tuner.lowering.tiles import ByLength, Loop, Node, Pieces, Softmax, TiledStage, blocks_of, find, walk
from tuner.ops.ir import SEGMENT, Apply, Expr, Read, free_indices
from tuner.ops.samples import Lengths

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
_ALGORITHM_CYCLES = {"operations": 0.35, "shared": 3.0, "idle": 1.0}
_COSTLY = {"exp": 10, "log": 20, "tanh": 20, "erf": 20, "sqrt": 10, "/": 6}
_COSTLY |= {"sin": 25, "cos": 25, "pow": 70, "sigmoid": 18, "silu": 18, "gelu": 24}
"""In operations."""


def _operations(term: Expr) -> int:
    """Of a vector of the term. Subscripts are scalars, and what is computed only as a fallback does not count."""
    if not isinstance(term, Apply):
        return 0
    return _COSTLY.get(term.op, 1) + sum(map(_operations, term.args))


class Tally:
    """`sums` are a batch's, in vector operations. `largest` has sizes, and footprints in bytes."""

    def __init__(self, plan: Plan, threads: int, batches: Sequence[Lengths]) -> None:
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.largest: defaultdict[str, float] = defaultdict(float)
        self._threads, self._tasks = threads, threads * plan.driver.tasks_per_thread
        every = {name: np.concatenate([batch[name] for batch in batches]) for name in plan.program.offsets}
        count = len(next(iter(every.values())))
        segments = {name: sizes[:: math.ceil(count / _MOST_SEGMENTS)].astype(float) for name, sizes in every.items()}
        tokens = {name: np.array([batch[name].sum() for batch in batches], float) for name in every}
        for self._plan in plan.variants:
            for pieces in self._plan.pieces:
                offered = tokens if pieces.group.over_tokens else segments
                runs = 1 if pieces.group.over_tokens else count / len(batches)
                if route := self._plan.nest.route_of(pieces.group):
                    each = [route_lengths(self._plan.symbols, route, batch) for batch in batches]
                    offered = {name: np.concatenate([one[name] for one in each]).astype(float) for name in each[0]}
                    runs = len(offered[route.row]) / len(batches)
                own, before = chosen(self._plan.guard, offered), self.sums["useful"]
                self._lengths = {name: sizes[own] for name, sizes in offered.items()}
                self._weight = runs / len(own)
                if own.any():
                    self._add_pieces(pieces, int(own.sum()))
                if self._plan.is_short:
                    self.sums["short"] += self.sums["useful"] - before

    @property
    def cycles(self) -> float:
        """Of all threads together."""
        return sum(self.sums[name] * cost for name, cost in _CYCLES.items())

    @property
    def all_cycles(self) -> float:
        """With what tiles do not change, but an algorithm does."""
        return self.cycles + sum(self.sums[name] * cost for name, cost in _ALGORITHM_CYCLES.items())

    def _add_pieces(self, pieces: Pieces, count: int) -> None:
        self._chosen, cycles, useful = np.ones(count, bool), self.cycles, self.sums["useful"]
        counts = np.ones(count) * math.prod(np.ceil(self._extent(name) / size) for name, size in pieces.sizes)
        volumes = (self._volume(stage.indices) for stage in pieces.group.stages)
        work = sum(volumes, np.ones(count))
        self._add_intermediates(pieces)
        for node in find(pieces.body, SegmentsInLanes):
            self._add_tiny_segments(node, pieces.group)
        if self._chosen.any():
            self._count("pieces", counts[self._chosen])
            self._add_stages(pieces.body, pieces)
        self._add_balance(work, counts, self.cycles - cycles, (self.sums["useful"] - useful) * self._plan.isa.lanes)

    def _add_tiny_segments(self, node: SegmentsInLanes, group: Group) -> None:
        """Those that it takes are no longer chosen. A turn costs the same, however few of its segments are tiny."""
        (lengths,), lanes = self._lengths.values(), self._plan.isa.lanes
        self._chosen = tiny = lengths <= node.rows
        turns = np.full(len(tiny), (1 - (1 - tiny.mean()) ** node.segments) / node.segments)
        self._count("turns", turns * node.segments)
        for stage in group.stages:
            indices = (*stage.reduced, *stage.target.dims)
            issued = (
                turns * node.segments * shape_of(map(self._plan.dims.__getitem__, indices), node.rows).stride / lanes
            )
            self._count("useful", self._volume(indices) / lanes)
            self._count("issued", issued)
            self._count("operations", issued * (2 + sum(map(_operations, stage.terms))))
            self._count("loop_loads", issued)
        self._note(tiny_rows=node.rows)
        self._chosen = ~tiny

    def _add_stages(self, nodes: Iterable[Node], pieces: Pieces) -> None:
        for node in nodes:
            if isinstance(node, ByLength):
                every, before = self._chosen, self.sums["useful"]
                self._chosen = (self._extent(node.index) < node.threshold) == node.short
                if self._chosen.any():
                    self._add_stages(node.body, pieces)
                if node.short:
                    self.sums["short"] += self.sums["useful"] - before
                self._chosen = every
            elif isinstance(node, TiledStage) and isinstance(node.stage, Loops):
                self._add_loops(node, pieces)
            elif isinstance(node, TiledStage) and isinstance(node.stage, Contraction | SoftmaxContraction):
                self._add_products(node)
            elif isinstance(node, TiledStage):
                self._add_irregular(node)

    def _add_irregular(self, tiled: TiledStage) -> None:
        """A rank, a scatter or a sort. One with no vectors takes a turn for each element."""
        lanes, elements, scatters = (
            self._plan.isa.lanes,
            self._volume(tiled.stage.indices),
            find(tiled.body, ScatterLoop),
        )
        in_vectors = find(tiled.body, RankLoop) or any(each.vectors for each in scatters)
        issued = elements / (lanes if in_vectors else 1)
        self._count("useful", elements / lanes)
        for name, each in {
            "issued": 1,
            "turns": 1,
            "loop_loads": 2,
            "operations": 4 + sum(map(_operations, tiled.stage.terms)),
        }.items():
            self._count(name, issued * each)
        for scatter in scatters:
            self._note(gathers=True, lookahead=scatter.lookahead)
            self._note(loop_vectors=scatter.vectors.lanes / lanes if scatter.vectors else 0)
            if scatter.stage.target.batch_wide and not scatter.shared:
                self._count("idle", issued * (self._threads - 1))

    def _add_balance(self, work: Sizes, pieces: Sizes, cycles: float, multiply_adds: float) -> None:
        """Threads end up to a task apart, and a task is no smaller than a piece."""
        threads, wanted = self._threads, self._tasks
        if threads > 1:
            piece = float((work * work / np.maximum(pieces, 1)).sum() / work.sum() / (work.sum() * self._weight))
            task = min(max(piece, 1 / wanted, _SMALLEST_TASK / max(multiply_adds, 1)), 1)
            self.sums["idle"] += cycles * max(task * threads - 1, task * (threads - 1) / 2)
            self.sums["tasks"] += 1 / task

    def _add_intermediates(self, pieces: Pieces) -> None:
        nest, group, chunks = self._plan.nest, pieces.group, pieces.chunks
        private, held = nest.private(group), 0.0
        for stage in group.stages:
            if stage.target.name in private:
                sizes = (min(self._typical(name), chunks.get(name, math.inf)) for name in stage.target.dims)
                held += 4 * math.prod(sizes)
            elif not nest.symbols.is_argument(stage.target.name):
                self._count("shared", self._volume(stage.target.dims) / self._plan.isa.lanes)
        self._note(private=held)

    def _extent(self, index: str) -> Sizes:
        if index != SEGMENT and (offsets := self._plan.dims[index].offsets):
            dim, lengths = self._plan.dims[index], self._lengths[offsets][self._chosen]
            blocks: Sizes = np.ceil(lengths / (dim.block or 1))
            return lengths / np.maximum(blocks, 1) if dim.within else blocks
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

    def _note(self, **sizes: float) -> None:
        for name, size in sizes.items():
            self.largest[name] = max(self.largest[name], size)

    def _add_products(self, tiled: TiledStage) -> None:
        for node, around in walk(tiled.body):
            if isinstance(node, BlockLoad | TileDot | Softmax):
                blocks = blocks_of(around)
                repeats = self._volume([index for index, size in blocks.items() if size == 1])
                if isinstance(node, BlockLoad):
                    self._add_load(node, blocks, repeats)
                elif isinstance(node, TileDot):
                    self._add_dot(tiled.stage, node, blocks, repeats)
                else:
                    self._add_softmax(node.stage, around, repeats)

    def _add_load(self, load: BlockLoad, blocks: dict[str, int], repeats: Sizes) -> None:
        """An operand is loaded again for each block of an index that it does not have."""
        own, is_rows = (load.operand.index, load.operand.depth), isinstance(load, RowsLoad)
        passes = [np.ceil(self._extent(name) / size) for name, size in blocks.items() if size > 1 and name not in own]
        vectors = math.prod(passes, start=repeats * self._volume(own) / load.tile.lanes)
        if passes:
            self._count("streamed", vectors / load.tile.kernel.packing.depth)
        self._note(prepacked=load.place == "bound")
        if isinstance(load, QuantisedLoad):
            rows = next(self._extent(name) for name, size in blocks.items() if size > 1 and name not in own)
            words = vectors / load.tile.kernel.packing.depth
            self._count("packed", words * np.where(rows <= load.few_rows, np.ceil(rows / 8) / 2, 1))
        if load.place == "scratch":
            self._count("packed" if load.along_depth == is_rows else "transposed", vectors)
            self._count("operations", vectors * _operations(load.operand.term))

    def _add_softmax(self, stage: SoftmaxContraction, around: Sequence[Node], repeats: Sizes) -> None:
        *_, queries, keys, panel = (node for node in around if isinstance(node, Loop))
        vectors = np.ceil(self._extent(queries.index) / self._plan.isa.lanes)
        self._count("weighed", repeats * vectors * self._extent(keys.index) / (2 if stage.condition else 1))
        height, block = (min(self._typical(loop.index), loop.block) for loop in (queries, keys))
        row = 4 * float(self._extent(stage.keys.depth).mean() + self._extent(stage.values.index).mean())
        self._note(kept=4 * block * panel.block, passing=block * row, block=row * (block + height))
        self._note(block_rows=height, block_keys=block, masked=stage.condition is not None)
        self._note(packs_values=find(keys.body, BlockLoad)[-1].place == "scratch")

    def _add_dot(self, stage: Stage, dot: TileDot, blocks: dict[str, int], repeats: Sizes) -> None:
        tile, indices = dot.tile, (dot.rows.index, dot.columns.index, dot.rows.depth)
        rows, columns, depth = map(self._extent, indices)
        row_block, column_block, depth_block = (blocks.get(index, 1 << 30) for index in indices)
        # A softmax's condition is taken to be a triangle: a panel skips half the keys, but none beside its own rows.
        share = 0.5 if isinstance(stage, SoftmaxContraction) and stage.condition else 1
        self._count("useful", share * rows * columns * depth * repeats / tile.lanes)
        if dot.rows.index in stage.reduced:
            rows = np.minimum(rows, np.ceil(share * rows + tile.width / 2))
        else:
            depth = share * depth
        self._add_tiles(dot, (repeats, rows, columns, depth), (row_block, depth_block))
        self._count("spilled", repeats * rows * columns * (np.ceil(depth / depth_block) - 1).clip(0) / tile.lanes)
        self._note(packs_rows=tile.padded, prefetch=bool(dot.prefetch))
        if isinstance(stage, SoftmaxContraction):
            return
        finish = stage.fold.term if isinstance(stage, Contraction) and stage.fold else stage.value
        self._count("operations", repeats * rows * columns / tile.lanes * _operations(finish))
        height, width, steps = map(min, map(self._typical, indices), (row_block, column_block, depth_block))
        step_bytes = 4 * steps / tile.kernel.packing.depth
        # One side of a tile is used again by the next tile, while the other side's block streams past it.
        kept, passing = (tile.width, height) if dot.stationary == "rows" else (tile.rows, width)
        self._note(kept=step_bytes * kept, passing=step_bytes * passing, block=step_bytes * (height + width))
        self._note(block_rows=height, block_columns=width, block_depth=steps, rows_stay=dot.stationary == "rows")
        self._note(fetches_weights="next panel" in dot.prefetch)

    def _add_tiles(self, dot: TileDot, sizes: Sequence[Sizes], blocks: tuple[int, int]) -> None:
        """`sizes` are repeats, rows, columns and depth. `blocks` cut the rows and the depth."""
        (repeats, rows, columns, depth), tile, step = sizes, dot.tile, dot.tile.tail_step
        vectors, steps = np.ceil(columns / tile.lanes), np.ceil(depth / tile.kernel.packing.depth)
        # The axes are: a whole tile or one of two kinds of short one; a whole block or the last; likewise a panel.
        widths = np.array([np.full_like(vectors, tile.vectors), vectors % tile.vectors])
        panels = np.array([vectors // tile.vectors, widths[1] > 0])
        block = np.array([np.full_like(rows, blocks[0]), rows % blocks[0]])[:, None]
        tall = np.full_like(widths, tile.rows)
        if dot.narrows:
            tall = np.maximum(tall, np.minimum(8, tile.rows * tile.vectors // np.maximum(widths, 1)))
        whole, left = np.divmod(block, tall)
        one = np.ones_like(left)
        if step == 1:
            shared = (left > 0) & (whole > 0)
            heights = [tall * one, np.where(shared, (left + tall) / 2, left), one]
            counts = [whole - shared, 1.0 * (left > 0) + shared, 0 * one]
        else:
            short = np.minimum(round_each_up(left, step), tall) if tile.padded else left // step * step
            heights, counts = [tall * one, short, one], [whole, 1.0 * (short > 0), np.maximum(left - short, 0)]
        height = np.array(heights)
        tiles = np.array(counts) * np.array([rows // blocks[0], np.ones_like(rows)])[:, None] * (panels * repeats)
        sums, turns, visits = height * widths, tiles * steps, tiles * np.ceil(depth / blocks[1])
        self._count("issued", sums * turns)
        self._count("wasted", (vectors * tile.lanes - columns) / tile.lanes * rows * steps * repeats)
        self._count("tail", sums * turns * (sums < tile.rows * tile.vectors))
        self._count("stalled", np.maximum(_LATENCY * _PORTS - sums, 0) * turns)
        self._count("loads", (height + widths) * turns)
        self._count("broadcasts", height * turns)
        self._count("steps", turns / tile.unroll)
        self._count("tile_cycles", np.maximum(np.maximum(sums, height + widths) / _PORTS, _LATENCY) * turns)
        self._count("tiles", visits)
        self._count("stored", sums * visits)
        self._note(registers=(tile.rows + 1) * tile.vectors + 1, depth_a_word=tile.kernel.packing.depth)
        self.sums["code"] += sum(tile.heights) + tile.rows * tile.vectors * tile.unroll

    def _add_loops(self, tiled: TiledStage, pieces: Pieces) -> None:
        plan, stage, lanes, vectors = self._plan, tiled.stage, self._plan.isa.lanes, vectors_of(tiled.body)
        assert isinstance(stage, Loops)
        operations = _operations(stage.reduction.term if stage.reduction else stage.value) + bool(stage.reduction)
        if narrow := find(tiled.body, NarrowRows):
            self._add_narrow_rows(stage, narrow[0], operations)
            return
        reduced = () if isinstance(stage.reduction, Scan) else stage.reduced
        vector, padded = (vectors.index, vectors.tail == "pad") if vectors else (None, False)
        repeats = self._volume([name for name in (*stage.target.dims, *reduced) if name != vector])
        length = self._extent(vector) if vector else np.ones_like(repeats)
        wide = max(lanes, vectors.masked if padded else vectors.lanes) if vectors else lanes
        if padded:
            turns = np.ceil(length / wide)
            issued = masked = turns * wide / lanes
        else:
            masked = np.ceil(length % wide / lanes)
            turns, issued = length // wide + masked, np.ceil(length / lanes)
        steps = [plan.nest.step(read, vector) if vector else "still" for read in stage.reads]
        self._count("useful", repeats * length / lanes)
        self._count("issued", repeats * issued)
        self._count("wasted", repeats * (issued - length / lanes))
        self._count("tail", repeats * masked)
        # Rows that are jammed, and the dot products of one vector, share their turns and some of their loads.
        jammed = (
            min([self._typical(jam.index) for jam in jams] + [jams[0].rows]) if (jams := find(tiled.body, Jam)) else 1
        )
        dots = max((loop.vectors.lanes for loop in find(tiled.body, VectorLoop) if vector in reduced), default=1)
        loads = (1 / jammed + 1 / dots) if dots > 1 else steps.count("contiguous") / jammed + (not reduced)
        self._count("operations", repeats * issued * operations)
        self._count("loop_loads", repeats * issued * loads)
        self._count("gathered", repeats * issued * sum(self._gathered(stage, read, vector) for read in stage.reads))
        self._count("turns", repeats * turns / jammed / dots)
        self._note(jam_rows=jammed, dots=dots)
        if vector in reduced:
            # It ends in a sum across its vectors and lanes.
            self._count("loops", repeats * (1 + wide / lanes / 2) / min(dots * jammed, 6))
        elif reduced:
            self._count("loops", turns * self._volume([name for name in stage.target.dims if name != vector]))
            self._count("column_passes", repeats * turns)
            self._note(lookahead=find(tiled.body, VectorReduction)[0].lookahead)
        else:
            self._count("loops", repeats)
        self._note(loop_vectors=wide / lanes, gathers=any(tensor.index_into for tensor in plan.symbols.program.inputs))
        self._note(loop_padded=padded)
        if all(isinstance(each, Loops) for each in pieces.group.stages):
            for index, size in pieces.sizes:
                self._note(loop_rows=size / VECTOR_PIECE if index == vector else size)
        self.sums["code"] += wide / lanes

    def _gathered(self, stage: Loops, read: Read, vector: str | None) -> float:
        """The loads of a scattered read, for each vector of terms."""
        plan = self._plan
        if not vector or plan.nest.step(read, vector) != "scattered":
            return 0.0
        once = stage.reduction and stage.reduction.index not in free_indices(read)
        steps = self._typical(stage.reduced[0]) if once else 1.0
        return (short_stride(plan.nest, plan.isa, read, vector) or plan.isa.lanes) / steps

    def _add_narrow_rows(self, stage: Loops, node: NarrowRows, operations: int) -> None:
        lanes, width = self._plan.isa.lanes, self._typical(node.minor) if node.minor else 1
        repeats = self._volume([name for name in stage.target.dims if name not in (node.index, node.minor)])
        turns = repeats * np.maximum(np.ceil(self._extent(node.index) / (node.lanes // width)), 1)
        useful, issued = repeats * self._extent(node.index) * width / lanes, turns * node.lanes / lanes
        for name, amounts in {"useful": useful, "wasted": issued - useful, "turns": turns, "loops": repeats}.items():
            self._count(name, amounts)
        for name, each in {"issued": 1, "tail": 1, "loop_loads": 1, "operations": operations + 1}.items():
            self._count(name, issued * each)
        self._note(loop_vectors=node.lanes / lanes, narrow_rows=node.lanes // width)
