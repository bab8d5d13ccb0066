"""How much a plan computes on a batch, and how much of that is padding, counted exactly from its tile IR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.backends.base import Work
from tuner.backends.cpu.nodes import RegisterTile, TileDot, Vectors, vectors_of
from tuner.backends.cpu.plan import Plan
from tuner.lowering.algebra import evaluate, reads
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.stages import SoftmaxContraction, Stage
from tuner.lowering.tiles import ByLength, Node, TiledStage, find
from tuner.ops.ir import SEGMENT, Expr, Index, Length
from tuner.ops.samples import Lengths

Counts = NDArray[np.int64]


def work_of(plan: Plan, lengths: Lengths) -> list[Work]:
    totals: dict[str | None, tuple[float, float]] = {}
    for pieces in plan.pieces:
        columns = [[sum(each.tolist())] if pieces.group.over_tokens else each.tolist() for each in lengths.values()]
        shapes, repeats = np.unique(np.array(columns, np.int64).T, axis=0, return_counts=True)
        for shape, repeat in zip(shapes.tolist(), repeats.tolist(), strict=True):
            given = dict(zip(lengths, shape, strict=True))
            extents = {n: given[d.offsets] if d.offsets else d.size or d.typical or 1 for n, d in plan.dims.items()}
            for work in _Segment(extents).work(pieces.body):
                useful, computed = totals.get(work.arithmetic, (0.0, 0.0))
                totals[work.arithmetic] = useful + repeat * work.useful, computed + repeat * work.computed
    return [Work(name, *sums) for name, sums in totals.items()]


def _up(size: Counts | int, multiple: int) -> Counts:
    return np.asarray(-(-size // multiple) * multiple)


def _computed_rows(rows: Counts | int, tile: RegisterTile) -> Counts:
    left = rows % tile.rows if tile.padded else 0
    return np.asarray(rows - left + np.minimum(_up(left, tile.tail_step), tile.rows))


@dataclass(frozen=True)
class _Segment:
    extents: dict[str, int]

    def work(self, nodes: Iterable[Node]) -> Iterator[Work]:
        for node in nodes:
            if isinstance(node, ByLength) and (self.extents[node.index] < node.threshold) == node.short:
                yield from self.work(node.body)
            elif isinstance(node, TiledStage):
                dots = find(node.body, TileDot)
                if isinstance(node.stage, SoftmaxContraction):
                    yield self._scores(node.stage, dots.pop(0))
                yield self._product(node.stage, dots[0]) if dots else self._loops(node.stage, vectors_of(node.body))

    def _volume(self, indices: Iterable[str], *without: str | None) -> int:
        return math.prod(self.extents[name] for name in indices if name not in without)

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

    def _product(self, stage: Stage, dot: TileDot) -> Work:
        """A row skips the steps that its condition excludes, so only vectors, words and short tiles are padded."""
        tile, (_, steps) = dot.tile, self._steps(dot.condition, dot.rows.depth, dot.rows.index, 1)
        width = self.extents[dot.columns.index]
        repeats = self._volume(stage.target.dims, dot.rows.index, dot.columns.index)
        padding = _computed_rows(len(steps), tile) / max(len(steps), 1)
        computed = _up(steps, tile.kernel.packing.depth).sum() * padding * _up(width, tile.lanes)
        return Work(tile.kernel.name, float(steps.sum()) * width * repeats, float(computed) * repeats)

    def _scores(self, stage: SoftmaxContraction, dot: TileDot) -> Work:
        """A panel of queries scores every key that any of them needs."""
        tile, row, key = dot.tile, dot.columns.index, dot.rows.index
        queries, keys = self._steps(stage.condition, key, row, tile.width)
        depth, repeats = self.extents[dot.rows.depth], self._volume(stage.target.dims, row, stage.values.index)
        useful = float(self._steps(stage.condition, key, row, 1)[1].sum()) * depth
        computed = (_up(queries, tile.lanes) * _computed_rows(keys, tile)).sum() * _up(depth, tile.kernel.packing.depth)
        return Work(tile.kernel.name, useful * repeats, float(computed) * repeats)

    def _loops(self, stage: Stage, vectors: Vectors | None) -> Work:
        others = self._volume((*stage.target.dims, *stage.reduced), vectors.index if vectors else None)
        length, lanes = (self.extents[vectors.index], vectors.masked or 1) if vectors else (1, 1)
        return Work(None, float(others * length), float(others * _up(length, lanes)))
