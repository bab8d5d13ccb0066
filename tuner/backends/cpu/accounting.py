"""How much a plan computes on a batch, and how much of that is padding, counted exactly from its tile IR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.backends.base import Work
from tuner.backends.cpu.microkernels.portable import MULTIPLY_ADD
from tuner.backends.cpu.nodes import (
    Jam,
    NarrowRows,
    RegisterTile,
    ScanLoop,
    SegmentsInLanes,
    TileDot,
    VectorLoop,
    VectorReduction,
    vectors_of,
)
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.tiny_segments import shape_of
from tuner.lowering.algebra import evaluate, is_index_arithmetic
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.guards import chosen
from tuner.lowering.routes import route_lengths
from tuner.lowering.stages import SoftmaxContraction, Stage
from tuner.lowering.tiles import ByLength, Node, Pieces, TiledStage, find
from tuner.ops.ir import SEGMENT, Dim, Expr, Index, Length
from tuner.ops.samples import Lengths

Counts = NDArray[np.int64]


def work_of(plan: Plan, lengths: Lengths) -> list[Work]:
    totals: dict[str | None, tuple[float, float]] = {}
    for variant, pieces in [(each, pieces) for each in plan.variants for pieces in each.pieces]:
        route = variant.nest.route_of(pieces.group)
        own = route_lengths(variant.symbols, route, lengths) if route else lengths
        columns = [[sum(each.tolist())] if pieces.group.over_tokens else each.tolist() for each in own.values()]
        shapes, repeats = np.unique(np.array(columns, np.int64).T, axis=0, return_counts=True)
        for shape, repeat in zip(shapes.tolist(), repeats.tolist(), strict=True):
            given = dict(zip(own, shape, strict=True))
            if not chosen(variant.guard, given):
                continue
            for work in _work_of_pieces(pieces, variant.dims, given):
                useful, computed = totals.get(work.arithmetic, (0.0, 0.0))
                totals[work.arithmetic] = useful + repeat * work.useful, computed + repeat * work.computed
    return [Work(name, *sums) for name, sums in totals.items()]


def _work_of_pieces(pieces: Pieces, dims: Mapping[str, Dim], lengths: Mapping[str, int]) -> Iterator[Work]:
    tiny, length = find(pieces.body, SegmentsInLanes), max(lengths.values())
    if not tiny or length > tiny[0].rows:
        yield from _work(pieces.body, dims, lengths)
        return
    for stage in pieces.group.stages:
        shape = shape_of((dims[name] for name in (*stage.reduced, *stage.target.dims)), tiny[0].rows)
        yield Work(None, float(shape.width * (length if shape.rows else 1)), float(shape.stride))


def _work(nodes: Iterable[Node], dims: Mapping[str, Dim], lengths: Mapping[str, int]) -> Iterator[Work]:
    for node in nodes:
        if isinstance(node, ByLength) and (lengths[str(dims[node.index].offsets)] < node.threshold) == node.short:
            yield from _work(node.body, dims, lengths)
        elif isinstance(node, TiledStage):
            for extents in _extents(node.stage, dims, lengths):
                yield from _Segment(extents).work(node)


def _extents(stage: Stage, dims: Mapping[str, Dim], lengths: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Of a segment, or for a stage that works within blocks, of its whole blocks and then of its last."""
    extents = {n: lengths.get(d.offsets, 0) if d.offsets else d.size or d.typical or 1 for n, d in dims.items()}
    blocks = {name: divmod(extents[name], dim.block) for name, dim in dims.items() if dim.block}
    if not any(dims[name].within for name in stage.indices):
        yield extents | {name: whole + bool(rest) for name, (whole, rest) in blocks.items()}
        return
    yield extents | {n: dims[n].block or 0 if dims[n].within else whole for n, (whole, _) in blocks.items()}
    yield extents | {n: rest if dims[n].within else int(rest > 0) for n, (_, rest) in blocks.items()}


def _up(size: Counts | int, multiple: int) -> Counts:
    return np.asarray(-(-size // multiple) * multiple)


def _computed_rows(rows: Counts | int, tile: RegisterTile) -> Counts:
    left = rows % tile.rows if tile.padded else 0
    return np.asarray(rows - left + np.minimum(_up(left, tile.tail_step), tile.rows))


@dataclass(frozen=True)
class _Segment:
    extents: dict[str, int]

    def work(self, tiled: TiledStage) -> Iterator[Work]:
        dots = find(tiled.body, TileDot)
        if isinstance(tiled.stage, SoftmaxContraction):
            yield self._scores(tiled.stage, dots.pop(0))
        yield self._product(tiled.stage, dots[0]) if dots else self._loops(tiled)

    def _volume(self, indices: Iterable[str], *without: str | None) -> int:
        return math.prod(self.extents[name] for name in indices if name not in without)

    def _steps(self, condition: Expr | None, step: str, row: str, height: int) -> tuple[Counts, Counts]:
        """For each block of rows, how many rows it has and how many steps lie within the condition's bounds."""
        first = np.arange(0, self.extents[row], height)
        last = np.minimum(first + height, self.extents[row]) - 1
        steps = np.full(len(first), self.extents[step])
        if condition is not None and is_index_arithmetic(condition):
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

    def _loops(self, tiled: TiledStage) -> Work:
        stage, vectors, narrow = tiled.stage, vectors_of(tiled.body), find(tiled.body, NarrowRows)
        indices = stage.target.dims if find(tiled.body, ScanLoop) else stage.indices
        if narrow:
            index, rows = narrow[0].index, narrow[0].lanes // self._volume(filter(None, [narrow[0].minor]))
        else:
            index, rows = (vectors.index, vectors.masked or 1) if vectors else (SEGMENT, 1)
        others, length = self._volume(indices, index), self.extents.get(index, 1)
        thin = find(tiled.body, Jam) or any(each.along for each in find(find(tiled.body, VectorLoop), VectorReduction))
        return Work(MULTIPLY_ADD.name if thin else None, float(others * length), float(others * _up(length, rows)))
