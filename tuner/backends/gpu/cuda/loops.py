"""Plain loops, a tile at a time. A stage's tile stays in registers for the later stages that can take it from there.

for the result's other indices, by their blocks:
    for step in band, by its block:              # if there is a reduction
        totals = combine(totals, terms)
    store value(the totals, combined along the steps)
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tuner.backends.gpu.cuda.nodes import Kernel, Ranking, Tile
from tuner.backends.gpu.cuda.ranking import emit_ranking
from tuner.backends.gpu.cuda.scope import Scope
from tuner.backends.gpu.cuda.steps import Steps
from tuner.backends.gpu.cuda.values import Int, Value, both, call, compare, constant, position, select
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import scales_its_terms
from tuner.lowering.tiles import Loop, Reduction, Store, TiledStage, find
from tuner.ops.ir import Reduce

_NOTHING = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}
_NOTHING |= {"int_sum": 0, "int_max": -(2**63), "int_min": 2**63 - 1}


def emit_loops(start: Scope, kernel: Kernel, read_elsewhere: Collection[str]) -> None:
    """The tiles' axes are the piece's, then the reduction's, then that of the result's index that is left."""
    wide, stages = [(index, size) for index, size in kernel.sizes if size > 1], find(kernel.body, TiledStage)
    inner = max(len(find(tile.body, Loop)) + bool(tile.loops) for tile in find(kernel.body, Tile))
    piece = replace(start, rank=len(wide) + inner)
    for axis, (index, size) in enumerate(wide):
        piece = piece.over(index, size, axis)
    for tiled in stages:
        (tile,), name = find(tiled.body, Tile), tiled.stage.target.name
        over_steps = find(tile.body, Loop)
        with _results(piece, tile, len(wide) + len(over_steps)) as (scope, is_whole):
            steps = [Steps(scope, loop, len(wide), tiled.stage.target.dims, kernel) for loop in over_steps]
            for ranking in find(tile.body, Ranking):
                emit_ranking(steps[0], ranking.stage)
            for node in find(tile.body, Reduction):
                scope = scope.with_total(_reduce(steps[0], node.reduction))
            for store in find(tile.body, Store):
                _store(scope, store, is_whole, name in read_elsewhere)
        with piece.code.only_if(lambda name=name: name in piece.segment.loaded):  # type: ignore[misc]
            piece.code.barrier()


@contextmanager
def _results(piece: Scope, tile: Tile, axis: int) -> Iterator[tuple[Scope, bool]]:
    """The scope of each tile of results, and whether there is only one."""
    scope, is_whole = piece.at({}), True
    with ExitStack() as loops:
        for loop in tile.loops:
            first: Int = 0
            dim = piece.segment.symbols.dims[loop.index]
            if (dim.size or math.inf) > loop.block:
                is_whole = False
                first = loops.enter_context(piece.code.loop(0, piece.segment.extent(loop.index), loop.block))
            is_last = loop is tile.loops[-1]
            scope = scope.over(loop.index, loop.block, axis, first) if is_last else scope.at({loop.index: first})
        yield scope, is_whole


def _store(scope: Scope, store: Store, is_whole: bool, is_read_elsewhere: bool) -> None:
    segment, target = scope.segment, store.target
    value = scope.code.let(scope.value_of(store))
    if segment.symbols.is_argument(target.name) or target.name in segment.storage.narrow or not is_whole:
        scope.write(read_of(target), value)
        return
    held = value.cast(segment.memory(target.name).kind)
    segment.held[target.name] = held, [scope.places[index] for index in target.dims]
    with scope.code.only_if(lambda: is_read_elsewhere or target.name in segment.loaded):
        scope.at({}).write(read_of(target), value)


def _weight(count: Int) -> Value:
    """A power of two a little below 1 / count."""
    exponent = position(count + 1).cast("float32").bits_as("int32") & 0x7F800000
    return (0x7E800000 - exponent).bits_as("float32")


def _reduce(steps: Steps, reduction: Reduce) -> Value:
    scope, op = steps.scope, reduction.op
    code, extent, is_exact = scope.code, scope.segment.extent(reduction.index), op.startswith("int_")
    nothing, way = constant(_NOTHING[op], "int64" if is_exact else "float32"), op.removeprefix("int_")
    weight = code.let(_weight(extent), "weight") if scales_its_terms(reduction) else None
    totals = code.variable("totals", nothing, steps.shape)
    counts = code.variable("counts", position(0), steps.shape) if reduction.condition and way != "sum" else None
    with steps.each() as here:
        included = both(here.inside([reduction.index]), here.holds(reduction.condition))
        term = here.integer(reduction.term).cast("int64") if is_exact else here.number(reduction.term)
        term = select(included, term if weight is None else term * weight, nothing)
        if way in ("sum", "mean"):
            code.assign(totals, totals + term)
        else:
            options = "" if is_exact else "propagate_nan=tl.PropagateNan.ALL"
            code.assign(totals, call(f"{way}imum", totals, term, options=options))
        if counts is not None:
            code.assign(counts, counts + select(included, position(1), 0))
    total = totals.reduced("sum" if way == "mean" else way, steps.axis, keep=True)
    if way == "sum":
        return total
    if way != "mean" and not is_exact:  # Triton's passes over a NaN.
        total = total + select(compare("!=", totals, totals), totals, 0.0).reduced("sum", steps.axis, keep=True)
    count = code.let(position(extent) if counts is None else counts.reduced("sum", steps.axis, keep=True), "count")
    if way == "mean":
        total = call("div_rn", total, count.cast("float32") * (1.0 if weight is None else weight))
    return select(count > 0, total, 0)
