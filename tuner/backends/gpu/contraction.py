"""A matrix product, a tile for each block.

for depth in band, by depth_block:
    fill the rows' and the columns' panels; start loading the next
    sums += rows times columns
store value(sums)
"""

from __future__ import annotations

from collections.abc import Callable

from tuner.backends.cpu.tir import Value, compare
from tuner.backends.gpu.frame import Frame
from tuner.backends.gpu.panel import Panel
from tuner.backends.gpu.scope import Scope
from tuner.backends.gpu.tile import Tile, make_tile
from tuner.backends.gpu.tir import choose
from tuner.lowering.stages import Contraction, Stage


def emit_contraction(frame: Frame, stage: Contraction) -> None:
    code, product, scope = frame.code, frame.plan.product(stage), Scope(frame, frame.firsts)
    row, column, depth, block = stage.rows.index, stage.columns.index, stage.rows.depth, product.rows.depth
    rows = Panel(scope, product.rows, 0, stage.condition)
    columns = Panel(scope, product.columns, rows.end)
    panels = {rows: frame.firsts[row], columns: frame.firsts[column]}
    tile = make_tile(code, product.tile)
    start, _, _, stop = scope.band(stage.condition, depth, row, product.tile.rows, (0, frame.extent(depth)))
    start = code.let(start // block * block, "start")

    def fetch(step: Value) -> None:
        with code.when(step < stop):
            for panel, first in panels.items():
                panel.fetch(first, step)

    fetch(start)
    with code.loop(start, stop, block) as step:
        for panel, first in panels.items():
            panel.fill(first, step)
        code.barrier()
        fetch(step + block)
        tile.multiply(rows, columns)
        code.barrier()

    def alone(here: Scope) -> Value:
        total = code.registers("total", 1, fill=0.0)
        with code.loop(start, stop) as step:
            term = here.at({depth: step})
            value = term.number(stage.rows.term) * term.number(stage.columns.term)
            total[0] = total[0] + choose(term.holds(stage.condition), value, 0.0)
        return total[0]

    store_tile(scope, stage, tile, row, column, alone if stage.condition else None)


def store_tile(
    scope: Scope, stage: Stage, tile: Tile, row: str, column: str, alone: Callable[[Scope], Value] | None
) -> None:
    """Apply the stage's value to each sum, and store it.

    A tile drops a term that a condition excludes by multiplying it by 0, which a NaN or an infinity survives. So under
    a condition, a thread with a sum that is not finite computes its sums again, each `alone`, term by term.
    """
    code, shape = tile.code, tile.shape
    top, left, blocks = scope.indices[row], scope.indices[column], {row: shape.rows, column: shape.columns}
    width = scope.frame.plan.storage.width(column, shape.run)
    with code.unrolled(shape.thread_rows) as own_row, code.unrolled(shape.thread_columns // width) as run:
        here = scope.at({row: top + tile.row(own_row), column: left + tile.column(run * width)})
        with code.when(here.inside(blocks)):
            here.finish(stage, column, [tile.sums[tile.at(own_row, run * width + lane)] for lane in range(width)])
    if alone is None:
        return
    probe = code.registers("probe", 1, fill=0.0)
    with code.unrolled(shape.sums) as at:
        probe[0] = probe[0] + tile.sums[at] * 0.0
    with code.when(compare("!=", probe[0], 0.0)), code.loop(0, shape.sums) as at:
        own_row, own_column = at // shape.thread_columns, at % shape.thread_columns
        here = scope.at({row: top + tile.row(own_row), column: left + tile.column(own_column)})
        with code.when(here.inside(blocks)):
            here.finish(stage, column, [alone(here)])
