"""A matrix product, a tile for each block.

for depth in band, by depth_block:
    total += rows times columns
store value(total)
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tuner.backends.gpu.cuda.arithmetic import INT8
from tuner.backends.gpu.cuda.nodes import Kernel, TileDot
from tuner.backends.gpu.cuda.scope import Scope
from tuner.backends.gpu.cuda.values import Value, both, compare, constant, least, select
from tuner.lowering.tiles import Loop, Store, find

STEPS_ALONE = 16
"""Of a row that is computed by itself. It divides every block."""


def emit_contraction(piece: Scope, kernel: Kernel) -> None:
    (loop,), (dot,), (store,) = find(kernel.body, Loop), find(kernel.body, TileDot), find(kernel.body, Store)
    code, row, column, depth, dtype = piece.code, dot.rows.index, dot.columns.index, loop.index, dot.arithmetic.dtype
    start, stop = piece.span(loop, row, dot.height, kernel.part and kernel.part[0])
    rows, columns = piece.over(row, dot.height, 0), piece.over(column, dot.width, 1)
    total = empty_sums(piece, dot)
    with code.loop(start, stop, loop.block) as step:
        left = rows.over(depth, dot.depth, 1, step).operand(dot.rows.term, row, depth, dtype, loop.condition)
        right = columns.over(depth, dot.depth, 0, step).operand(dot.columns.term, column, depth, dtype)
        code.assign(total, multiplied(dot, left, right, total))
    tile = rows.over(column, dot.width, 1)
    tile.with_total(total.cast("float32")).store(store)
    if loop.condition is None:
        return
    with rows_alone(piece, tile, dot, total) as one:
        sums = code.variable("sums", 0.0, (STEPS_ALONE, dot.width))
        with code.loop(start, stop, STEPS_ALONE) as step:
            here = one.over(depth, STEPS_ALONE, 0, step)
            included = both(here.inside([depth]), here.holds(loop.condition))
            code.assign(sums, sums + select(included, here.number(dot.rows.term) * here.number(dot.columns.term), 0.0))
        one.with_total(sums.reduced("sum", 0, keep=True)).store(store)


def empty_sums(scope: Scope, dot: TileDot) -> Value:
    zero = constant(0, "int32" if dot.arithmetic == INT8 else "float32")
    return scope.code.variable(dot.result, zero, (dot.height, dot.width))


def multiplied(dot: TileDot, left: Value, right: Value, sums: Value) -> Value:
    arguments = ", ".join(filter(None, (left.text, right.text, sums.text, dot.arithmetic.options)))
    return Value(f"tl.dot({arguments})", sums.kind, sums.shape)


@contextmanager
def rows_alone(piece: Scope, tile: Scope, dot: TileDot, total: Value) -> Iterator[Scope]:
    """What is written inside runs for each of the tile's rows, if a sum is not finite. The scope has the columns.

    A tile drops a term that a condition excludes by multiplying it by 0, which a NaN or an infinity survives.
    """
    code, row, column = piece.code, dot.rows.index, dot.columns.index
    probe = select(tile.inside([row, column]), total * 0.0, 0.0).reduced("sum")
    with code.when(compare("!=", probe, 0.0)):
        code.barrier()
        first = piece.indices[row]
        with code.loop(first, least(first + dot.height, piece.segment.extent(row))) as at:
            yield piece.at({row: at}).over(column, dot.width, 1)
