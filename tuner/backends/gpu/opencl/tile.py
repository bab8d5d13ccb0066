"""A block's tile of sums, spread over its threads' registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import Int, Value
from tuner.backends.gpu.opencl.builder import Array, Code, call, widen
from tuner.backends.gpu.opencl.nodes import TileShape
from tuner.backends.gpu.opencl.panel import Panel

Combine = Callable[[Value, Value], Value]
_MOST_UNROLLED_DEPTH = 16


class BlockTile:
    """Each thread multiplies and adds for itself. Neighbouring threads have neighbouring rows, or runs of columns.

    for depth in panel, by 4:
        load 4 steps of each own row and column
        sums[row, column] += rows[row, step] * columns[column, step]       # unrolled
    """

    def __init__(self, code: Code, shape: TileShape) -> None:
        self.code, self.shape = code, shape
        self.sums = code.registers("sums", shape.sums, fill=0.0)

    def at(self, row: Int, column: Int) -> Int:
        """Where the sum for this thread's own row and column is."""
        return row * self.shape.thread_columns + column

    @contextmanager
    def cells(self) -> Iterator[tuple[Int, Int]]:
        with self.code.unrolled(self.shape.thread_rows) as row, self.code.unrolled(self.shape.thread_columns) as column:
            yield row, column

    def row(self, own: Int) -> Value:
        """Which row of the tile one of this thread's own is."""
        return self.code.thread // self.shape.across + own * self.shape.down

    def column(self, own: Int) -> Value:
        run, across = self.shape.run, self.shape.across
        return (self.code.thread % across + own // run * across) * run + (own % run if run > 1 else 0)

    def multiply(self, rows: Panel, columns: Panel) -> None:
        code, shape, steps = self.code, self.shape, rows.shape.depth // 4
        with code.unrolled(steps) if rows.shape.depth <= _MOST_UNROLLED_DEPTH else code.loop(0, steps) as step:
            left = self._operands(rows, self.row, shape.thread_rows, 1, step * 4)
            right = self._operands(columns, self.column, shape.thread_columns, shape.run, step * 4)
            with code.unrolled(4) as k, self.cells() as (row, column):
                at = self.at(row, column)
                self.sums[at] = self.sums[at] + left[row * 4 + k] * right[column * 4 + k]

    def _operands(self, panel: Panel, place: Callable[[Int], Value], count: int, run: int, depth: Int) -> Array:
        code, values = self.code, self.code.registers("operands", count * 4)
        if panel.shape.along_depth:
            with code.unrolled(count) as own:
                for k, word in enumerate(code.shared.words(panel.place(place(own), depth), 4)):
                    values[own * 4 + k] = widen(word, "float32", 0)
            return values
        with code.unrolled(4) as step, code.unrolled(count // run) as group:
            for lane, word in enumerate(code.shared.words(panel.place(place(group * run), depth + step), run)):
                values[(group * run + lane) * 4 + step] = widen(word, "float32", 0)
        return values

    def multiply_weights(self, weights: BlockTile, panel: Panel, columns: Panel) -> None:
        """sums += another tile's sums, which pass through the panel, times columns"""
        with weights.cells() as (row, column):
            word = call("bits_of", "uint32", weights.sums[weights.at(row, column)])
            self.code.shared[panel.place(weights.row(row), weights.column(column))] = word
        self.code.barrier()
        self.multiply(panel, columns)

    def combine_rows(self, values: Array, combine: Combine, exchange: int) -> None:
        """Combine each own row's value over the threads that share the row. Shared words from `exchange` are free."""
        code, across = self.code, self.shape.across
        with code.unrolled(self.shape.thread_rows) as row:
            word = call("bits_of", "uint32", values[row])
            code.shared[self.row(row) * across + code.thread % across + exchange] = word
        code.barrier()
        with code.unrolled(self.shape.thread_rows) as row:
            for first in range(0, across, 4):
                for lane, word in enumerate(code.shared.words(self.row(row) * across + first + exchange, 4)):
                    value = widen(word, "float32", 0)
                    values[row] = value if first == lane == 0 else combine(values[row], value)
