"""A matrix product, a tile for each block.

for depth in band, by depth_block:
    fill the rows' and the columns' panels; start loading the next
    sums += rows times columns
store value(sums)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tuner.backends.codegen.tir import Value, compare
from tuner.backends.gpu.edges import edges_of
from tuner.backends.gpu.opencl.builder import choose
from tuner.backends.gpu.opencl.nodes import BlockDot, SharedLoad
from tuner.backends.gpu.opencl.panel import Panel
from tuner.backends.gpu.opencl.scope import Scope
from tuner.backends.gpu.opencl.tile import BlockTile
from tuner.lowering.tiles import Loop, Node, Store, find


def emit_contraction(scope: Scope, nodes: Sequence[Node]) -> None:
    (loop,), (dot,), (store,) = find(nodes, Loop), find(nodes, BlockDot), find(nodes, Store)
    code, (rows_load, columns_load) = scope.code, find(nodes, SharedLoad)
    rows, columns = Panel(scope, rows_load, loop.condition), Panel(scope, columns_load)
    panels = {rows: scope.indices[dot.rows.index], columns: scope.indices[dot.columns.index]}
    tile = BlockTile(code, dot.tile)
    offered = (0, scope.segment.extent(loop.index))
    steps = edges_of(scope, loop.condition, loop.index, offered, dot.rows.index, dot.tile.rows)
    start, stop = code.let(steps.start // loop.block * loop.block, "start"), steps.stop

    def fetch(step: Value) -> None:
        with code.when(step < stop):
            for panel, first in panels.items():
                panel.fetch(first, step)

    fetch(start)
    with code.loop(start, stop, loop.block) as step:
        for panel, first in panels.items():
            panel.fill(first, step)
        code.barrier()
        fetch(step + loop.block)
        tile.multiply(rows, columns)
        code.barrier()

    def alone(here: Scope) -> Value:
        total = code.registers("total", 1, fill=0.0)
        with code.loop(start, stop) as step:
            term = here.at({loop.index: step})
            value = term.number(dot.rows.term) * term.number(dot.columns.term)
            total[0] = total[0] + choose(term.holds(loop.condition), value, 0.0)
        return total[0]

    store_tile(scope, store, dot, tile, alone if loop.condition else None)


def store_tile(
    scope: Scope, store: Store, dot: BlockDot, tile: BlockTile, alone: Callable[[Scope], Value] | None
) -> None:
    """Apply the stage's value to each sum, and store it.

    A tile drops a term that a condition excludes by multiplying it by 0, which a NaN or an infinity survives. So under
    a condition, a thread with a sum that is not finite computes its sums again, each `alone`, term by term.
    """
    code, shape, row, column = tile.code, tile.shape, dot.rows.index, dot.columns.index
    top, left, blocks = scope.indices[row], scope.indices[column], {row: shape.rows, column: shape.columns}
    width = scope.segment.storage.width(column, shape.run)
    with code.unrolled(shape.thread_rows) as own_row, code.unrolled(shape.thread_columns // width) as run:
        here = scope.at({row: top + tile.row(own_row), column: left + tile.column(run * width)})
        with code.when(here.inside(blocks)):
            here.store(store, column, [tile.sums[tile.at(own_row, run * width + lane)] for lane in range(width)])
    if alone is None:
        return
    probe = code.registers("probe", 1, fill=0.0)
    with code.unrolled(shape.sums) as at:
        probe[0] = probe[0] + tile.sums[at] * 0.0
    with code.when(compare("!=", probe[0], 0.0)), code.loop(0, shape.sums) as at:
        own_row, own_column = at // shape.thread_columns, at % shape.thread_columns
        here = scope.at({row: top + tile.row(own_row), column: left + tile.column(own_column)})
        with code.when(here.inside(blocks)):
            here.store(store, column, [alone(here)])
