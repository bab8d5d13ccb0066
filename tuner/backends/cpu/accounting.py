"""How much a plan computes on a batch, and how much of that is padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.backends import Lengths
from tuner.backends.cpu.plan import Plan, Tile
from tuner.lowering.algebra import evaluate, reads
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.stages import Contraction, Loops, Operand, SoftmaxContraction, Stage
from tuner.ops.ir import SEGMENT, Expr, Index, Length

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Work:
    """In multiply-adds of one arithmetic, or with `arithmetic` None in elements of plain loops."""

    arithmetic: str | None
    useful: float
    computed: float


def work_of(plan: Plan, lengths: Lengths) -> list[Work]:
    totals: dict[str | None, tuple[float, float]] = {}
    for group in plan.nest.groups:
        columns = [[sum(each.tolist())] if group.over_tokens else each.tolist() for each in lengths.values()]
        shapes, repeats = np.unique(np.array(columns, np.int64).T, axis=0, return_counts=True)
        for shape, repeat in zip(shapes.tolist(), repeats.tolist(), strict=True):
            given = dict(zip(lengths, shape, strict=True))
            extents = {n: given[d.offsets] if d.offsets else d.size or d.typical or 1 for n, d in plan.dims.items()}
            index = plan.length_index(group)
            chosen = plan.short if plan.short and index and extents[index] < plan.short_below else plan
            for work in (work for stage in group.stages for work in _Segment(chosen, extents).work(stage)):
                useful, computed = totals.get(work.arithmetic, (0.0, 0.0))
                totals[work.arithmetic] = useful + repeat * work.useful, computed + repeat * work.computed
    return [Work(name, *sums) for name, sums in totals.items()]


def _up(size: Counts | int, multiple: int) -> Counts:
    return np.asarray(-(-size // multiple) * multiple)


@dataclass(frozen=True)
class _Segment:
    plan: Plan
    extents: dict[str, int]

    def work(self, stage: Stage) -> Iterator[Work]:
        if isinstance(stage, Loops):
            yield self._loops(stage)
        elif isinstance(stage, Contraction):
            yield self._product(stage, self.plan.tile(stage), stage.rows.index, stage.columns)
        else:
            yield self._scores(stage)
            yield self._product(stage, self.plan.value_tile(), stage.queries.index, stage.values)

    def _volume(self, stage: Stage, *without: str) -> int:
        return math.prod(self.extents[name] for name in stage.target.dims if name not in without)

    def _steps(self, condition: Expr | None, step: str, row: str, height: int) -> tuple[Counts, Counts]:
        """For each block of rows, how many rows it has and how many steps lie within the condition's bounds."""
        first = np.arange(0, self.extents[row], height)
        last = np.minimum(first + height, self.extents[row]) - 1
        steps = np.full(len(first), self.extents[step])
        if condition is not None and not reads(condition):
            values: dict[Expr, object] = {Length(name): extent for name, extent in self.extents.items()}
            values.update({Index(name): extent // 2 for name, extent in {**self.extents, SEGMENT: 0}.items()})
            values |= {FIRST_ROW: first, LAST_ROW: last, START: 0, STOP: steps}
            band = band_of(condition, step, row)
            steps = np.maximum(evaluate(band.stop, values) - evaluate(band.start, values), 0)
        return last - first + 1, steps

    def _product(self, stage: Contraction | SoftmaxContraction, tile: Tile, row: str, columns: Operand) -> Work:
        """A row skips the steps that its condition excludes, so only vectors, words and short tiles are padded."""
        _, steps = self._steps(stage.condition, columns.depth, row, 1)
        width, repeats = self.extents[columns.index], self._volume(stage, row, columns.index)
        computed = float(_up(steps, tile.arithmetic.depth).sum())
        if isinstance(stage, Contraction) and self.plan.packs_rows(stage) and len(steps):
            computed *= self._padded_rows(len(steps), tile) / len(steps)
        return Work(
            tile.arithmetic.name, float(steps.sum()) * width * repeats, computed * int(_up(width, tile.lanes)) * repeats
        )

    def _padded_rows(self, rows: int, tile: Tile) -> int:
        left = rows % tile.rows
        return rows - left + min(int(_up(left, self.plan.settings.tail_step)), tile.rows)

    def _scores(self, stage: SoftmaxContraction) -> Work:
        """A panel of queries scores every key that any of them needs."""
        tile, (row, key) = self.plan.tile(stage), (stage.queries.index, stage.keys.index)
        queries, keys = self._steps(stage.condition, key, row, tile.width)
        if self.plan.packs_rows(stage):
            keys = np.array([self._padded_rows(count, tile) for count in keys.tolist()], np.int64)
        depth, repeats = self.extents[stage.keys.depth], self._volume(stage, row, stage.values.index)
        useful = float(self._steps(stage.condition, key, row, 1)[1].sum()) * depth
        computed = float((_up(queries, tile.lanes) * keys).sum() * _up(depth, tile.arithmetic.depth))
        return Work(tile.arithmetic.name, useful * repeats, computed * repeats)

    def _loops(self, stage: Loops) -> Work:
        vector = self.plan.vector_index(stage)
        others = math.prod(self.extents[name] for name in (*stage.target.dims, *stage.reduced) if name != vector)
        length = self.extents[vector] if vector else 1
        size = self.plan.dims[vector].size if vector else 1
        lanes = min(self.plan.isa.lanes, 1 << (size - 1).bit_length()) if size else self.plan.isa.lanes
        padded = self.plan.settings.loop_tail == "pad" and self.plan.isa.name == "avx512" and not size
        return Work(
            None,
            float(others * length),
            float(others * _up(length, lanes * (self.plan.settings.loop_vectors if padded else 1))),
        )
