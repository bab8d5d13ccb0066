"""A block's tile of sums, spread over its threads' registers. The products and the online softmax are written once,
against `BlockTile`. Each micro-kernel names a subclass, which says who holds which sum, and writes the instructions.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import Int, Value, position
from tuner.backends.gpu.builder import Array, Code, call, narrow, widen
from tuner.backends.gpu.nodes import TileShape
from tuner.backends.gpu.panel import Panel

Combine = Callable[[Value, Value], Value]
_MOST_UNROLLED_DEPTH = 16


class BlockTile(ABC):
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

    @abstractmethod
    def row(self, own: Int) -> Value:
        """Which row of the tile one of this thread's own is."""

    @abstractmethod
    def column(self, own: Int) -> Value: ...

    @abstractmethod
    def multiply(self, rows: Panel, columns: Panel) -> None:
        """sums += rows times columns"""

    @abstractmethod
    def multiply_weights(self, weights: BlockTile, panel: Panel | None, columns: Panel) -> None:
        """sums += another tile's sums times columns. They pass through the panel, unless the micro-kernel chains."""

    @abstractmethod
    def combine_rows(self, values: Array, combine: Combine, exchange: int) -> None:
        """Combine each own row's value over the threads that share the row. Shared words from `exchange` are free."""


def make_tile(code: Code, shape: TileShape) -> BlockTile:
    kind: type[BlockTile] = pkgutil.resolve_name(shape.kernel.emitter)
    return kind(code, shape)


class ThreadTile(BlockTile):
    """Each thread multiplies and adds for itself. Neighbouring threads have neighbouring rows, or runs of columns.

    for depth in panel, by 4:
        load 4 steps of each own row and column
        sums[row, column] += rows[row, step] * columns[column, step]       # unrolled
    """

    def row(self, own: Int) -> Value:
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

    def multiply_weights(self, weights: BlockTile, panel: Panel | None, columns: Panel) -> None:
        assert panel
        with weights.cells() as (row, column):
            word = call("bits_of", "uint32", weights.sums[weights.at(row, column)])
            self.code.shared[panel.place(weights.row(row), weights.column(column))] = word
        self.code.barrier()
        self.multiply(panel, columns)

    def combine_rows(self, values: Array, combine: Combine, exchange: int) -> None:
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


class TensorCoreTile(BlockTile):
    """A warp multiplies 16 by 16 by 8 in bfloat16 with `mma.m16n8k16`, and loads with `ldmatrix`.

    Both work on 8 by 8 matrices, of which lane 4g + t holds row g, columns 2t and 2t + 1 (NVIDIA's PTX ISA manual,
    "Matrix Fragments for mma.m16n8k16"). A thread's own rows are thus 8 apart, and its columns are pairs 8 apart.
    """

    def __init__(self, code: Code, shape: TileShape) -> None:
        super().__init__(code, shape)
        warp, warps_across = code.thread // 32, shape.across // 4
        self._lane = code.let(code.thread % 32, "lane")
        self._top = code.let(warp // warps_across * (8 * shape.thread_rows), "top")
        self._left = code.let(warp % warps_across * (4 * shape.thread_columns), "left")

    def row(self, own: Int) -> Value:
        return self._top + self._lane // 4 + own * 8

    def column(self, own: Int) -> Value:
        return self._left + self._lane % 4 * 2 + own // 2 * 8 + own % 2

    def multiply(self, rows: Panel, columns: Panel) -> None:
        def load(left: Array, square: Int, depth: Int) -> None:
            self._load_square(left, square * 4, rows, self._top + square * 16, depth, index_first=True)

        self._multiply(load, columns)

    def multiply_weights(self, weights: BlockTile, panel: Panel | None, columns: Panel) -> None:
        """Two neighbouring 16 by 8 results lie in the very threads that need them as one left operand."""

        def convert(left: Array, square: Int, depth: Int) -> None:
            for part in range(4):
                at = weights.at(square * 2 + part % 2, depth // 4 + part // 2 * 2)
                left[square * 4 + part] = narrow([weights.sums[at], weights.sums[at + 1]], "bfloat16")[0]

        self._multiply(convert, columns)

    def _multiply(self, load_left: Callable[[Array, Int, Int], None], columns: Panel) -> None:
        code, squares = self.code, self.shape.thread_rows // 2
        with code.unrolled(columns.shape.depth // 16) as step:
            left, right = code.registers("left", 4 * squares, "uint32"), code.registers("right", 4, "uint32")
            with code.unrolled(squares) as square:
                load_left(left, square, step * 16)
            with code.unrolled(self.shape.thread_columns // 4) as pair:
                self._load_square(right, 0, columns, self._left + pair * 16, step * 16, index_first=False)
                with code.unrolled(squares) as square, code.unrolled(2) as half:
                    upper, lower = (self.sums.address(self.at(square * 2 + n, pair * 4 + half * 2)) for n in (0, 1))
                    code.do("multiply_fragments", upper, lower, left.address(square * 4), right.address(half * 2))

    def _load_square(self, to: Array, at: Int, panel: Panel, index: Value, depth: Int, index_first: bool) -> None:
        """16 by 16 elements as four matrices. Lane 8m + r gives the address of line r of matrix m."""
        line, low, high = self._lane % 8, self._lane // 8 % 2 * 8, self._lane // 16 * 8
        index, depth = (index + low, high + depth) if index_first else (index + high, low + depth)
        along_depth = panel.shape.along_depth
        place = panel.place(index + line, depth) if along_depth else panel.place(index, line + depth)
        name = "load_fragments" if along_depth else "load_fragments_transposed"
        self.code.do(name, to.address(at), self.code.shared.address(place))

    def combine_rows(self, values: Array, combine: Combine, exchange: int) -> None:
        with self.code.unrolled(self.shape.thread_rows) as row:
            for distance in (1, 2):
                theirs = self.code.let(call("swap_in_warp", "float32", values[row], position(distance)))
                values[row] = combine(values[row], theirs)
