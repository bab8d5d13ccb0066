"""What a schedule will cost, in numbers that mean the same for every operator. The cost model learns from these."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.backends import Lengths
from tuner.backends.cpu.plan import Plan, Tile
from tuner.backends.cpu.slots import BALANCES
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage

Sizes = NDArray[np.float64]
_WORDS = ("rows", "columns", "split", "pad", "none", "segment", "float32", "bfloat16", "int8", *BALANCES)
_SUMS_IN_FLIGHT = 8
_MOST_SEGMENTS = 512


def features_of(plan: Plan, threads: int, batches: Sequence[Lengths]) -> dict[str, float]:
    lengths = {
        name: np.concatenate([batch[name] for batch in batches]).astype(np.float64)[:_MOST_SEGMENTS]
        for name in plan.program.offsets
    }
    per_batch = len(next(iter(batches[0].values())))
    tally = _Tally(plan, lengths, per_batch)
    for group in plan.nest.groups:
        tally.add_group(group)
    work = max(tally.sums["useful"], 1.0)
    settings = {
        f"knob_{name}": float(_WORDS.index(value) if isinstance(value, str) else value)
        for name, value in dataclasses.asdict(plan.settings).items()
    }
    shares = ("issued", "stalled", "loads", "tiles", "packed", "spilled", "streamed", "pieces", "short")
    return {
        **settings,
        **{f"{name}_share": tally.sums[name] / work for name in shares},
        "log_work": math.log2(work),
        "registers_share": tally.peaks["registers"] / plan.isa.registers,
        "inner_l1_share": tally.peaks["inner"] / plan.target.l1_bytes,
        "block_l2_share": tally.peaks["block"] / plan.target.l2_bytes,
        "pieces_a_thread": tally.sums["pieces"] / threads,
        "launches": len(plan.nest.launches),
        "lanes": plan.isa.lanes,
        "threads": threads,
    }


def _up(sizes: Sizes, multiple: float) -> Sizes:
    return np.ceil(sizes / multiple) * multiple


class _Tally:
    """Sums over the sample's segments, counted in vector operations, and the largest footprints in bytes."""

    def __init__(self, plan: Plan, lengths: dict[str, Sizes], per_batch: int) -> None:
        self.plan, self.lengths, self.per_batch = plan, lengths, per_batch
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.peaks: defaultdict[str, float] = defaultdict(float)

    def add_group(self, group: Group) -> None:
        whole, count = self.plan, len(next(iter(self.lengths.values())))
        starts = np.arange(0, count, max(self.per_batch, 1) if group.over_tokens else 1)
        self.extents = {name: np.add.reduceat(sizes, starts) for name, sizes in self.lengths.items()}
        self.chosen = np.ones(len(starts), bool)
        self.count("pieces", math.prod(np.ceil(self.extent(n) / size) for n, size in whole.chunks(group).items()))
        index = whole.length_index(group)
        short = self.extent(index) < whole.short_below if index else ~self.chosen
        for self.plan, self.chosen in ((whole.short or whole, short), (whole, ~short)):
            before = self.sums["useful"]
            for stage in group.stages if self.chosen.any() else ():
                self.add_stage(stage)
            self.sums["short"] += self.sums["useful"] - before if self.chosen is short else 0

    def extent(self, index: str) -> Sizes:
        dim = self.plan.dims[index]
        if dim.offsets:
            return self.extents[dim.offsets][self.chosen]
        return np.full(int(self.chosen.sum()), float(dim.size or dim.typical or 1))

    def count(self, name: str, amounts: Sizes | float) -> None:
        self.sums[name] += float(np.sum(amounts))

    def peak(self, **sizes: float) -> None:
        for name, size in sizes.items():
            self.peaks[name] = max(self.peaks[name], size)

    def volume(self, indices: Sequence[str]) -> Sizes:
        return np.prod([self.extent(index) for index in indices], axis=0) if indices else np.ones(1)

    def add_stage(self, stage: Stage) -> None:
        if isinstance(stage, Contraction):
            self.add_contraction(stage)
        elif isinstance(stage, SoftmaxContraction):
            self.add_softmax(stage)
        else:
            self.add_loops(stage)

    def add_tiles(self, tile: Tile, repeats: Sizes, rows: Sizes, columns: Sizes, depth: Sizes, step: int) -> None:
        vectors, steps = np.ceil(columns / tile.lanes), np.ceil(depth / tile.arithmetic.depth) * repeats
        across, down = np.ceil(vectors / tile.vectors), np.ceil(rows / tile.rows)
        issued = _up(rows, step) * vectors
        self.count("useful", rows * columns * depth * repeats / tile.lanes)
        self.count("issued", issued * steps)
        self.count("stalled", np.maximum(across * down * _SUMS_IN_FLIGHT - issued, 0) * steps)
        self.count("loads", (rows * across + vectors * down) * steps)
        self.count("tiles", across * down * repeats)
        self.peak(registers=(tile.rows + 1) * tile.vectors + 1)

    def add_contraction(self, stage: Contraction) -> None:
        plan, s, tile = self.plan, self.plan.settings, self.plan.tile(stage)
        rows, columns, depth = map(self.extent, (stage.rows.index, stage.columns.index, stage.rows.depth))
        repeats = self.volume([n for n in stage.target.dims if n not in (stage.rows.index, stage.columns.index)])
        padded, block = plan.packs_rows(stage), plan.depth_block(stage)
        self.add_tiles(tile, repeats, rows, columns, depth, s.tail_step if padded else 1)
        left = repeats * rows * depth * np.ceil(columns / plan.column_block) / tile.lanes
        right = repeats * columns * depth * np.ceil(rows / s.row_block) / tile.lanes
        self.count("streamed", left + right)
        self.count("packed", left * padded + right * (not plan.prepacks(stage)))
        self.count("spilled", repeats * rows * columns * np.ceil(depth / block) / tile.lanes)
        step_bytes = 4 * min(block, float(depth.mean())) / tile.arithmetic.depth
        kept = min(s.row_block, float(rows.mean())) + min(plan.column_block, float(columns.mean()))
        self.peak(inner=step_bytes * (tile.width if s.stationary == "rows" else tile.rows), block=step_bytes * kept)

    def add_softmax(self, stage: SoftmaxContraction) -> None:
        plan, s, tile = self.plan, self.plan.settings, self.plan.tile(stage)
        indices = (stage.queries.index, stage.keys.index, stage.keys.depth, stage.values.index)
        queries, keys, depth, columns = map(self.extent, indices)
        repeats = self.volume([name for name in stage.target.dims if name not in indices])
        # A condition is taken to be a triangle: a panel skips half the keys, but not those beside its own rows.
        scored = np.minimum(keys, (keys + tile.width) / 2) if stage.condition else keys
        packs_keys = plan.packs_rows(stage)
        self.add_tiles(tile, repeats, scored, queries, depth, s.tail_step if packs_keys else 1)
        self.sums["useful"] -= (
            float(np.sum((scored - keys / 2) * queries * depth * repeats)) / tile.lanes * bool(stage.condition)
        )
        self.add_tiles(plan.value_tile(), repeats, queries, columns, keys / 2 if stage.condition else keys, 1)
        passes = repeats * keys * np.ceil(queries / s.row_block) / tile.lanes
        self.count("streamed", passes * (depth + columns))
        self.count("packed", passes * (depth * packs_keys + columns * plan.packs_values(stage)))
        self.count("spilled", repeats * queries * columns * np.ceil(keys / s.key_block) / tile.lanes)
        block, row = min(s.key_block, float(keys.mean())), 4 * float(depth.mean() + columns.mean())
        self.peak(
            inner=block * (4 * tile.width + row / 2), block=row * (block + min(s.row_block, float(queries.mean())))
        )

    def add_loops(self, stage: Loops) -> None:
        plan, vector = self.plan, self.plan.vector_index(stage)
        lanes, wide = plan.isa.lanes, plan.isa.lanes * plan.settings.loop_vectors
        repeats = self.volume([name for name in (*stage.target.dims, *stage.reduced) if name != vector])
        length = self.extent(vector) if vector else np.ones(1)
        issued = repeats * _up(length, wide if plan.settings.loop_tail == "pad" else lanes) / lanes
        self.count("useful", repeats * length / lanes)
        self.count("issued", issued)
        self.count("loads", issued * len(stage.reads))
        self.count("tiles", repeats * np.ceil(length / wide))
        self.peak(registers=plan.settings.loop_vectors)
