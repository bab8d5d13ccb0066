"""The register tile. Every contraction, in every operator, goes through `emit_tile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tuner.backends.codegen.tir import Int, Span, Value, compare, select, value_of
from tuner.backends.cpu import neon
from tuner.backends.cpu.dots import dot, dot_pair
from tuner.backends.cpu.llvm import Code, Pointer, Variable, least, multiply_add
from tuner.backends.cpu.microkernels.record import Instruction
from tuner.backends.cpu.nodes import RegisterTile
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.steps import Steps
from tuner.ops.ir import Expr


@dataclass(frozen=True)
class Rows:
    """The side that is broadcast: word `step` of row `r` is at `first + r * stride + step * step_stride`.

    With int8, a row's scale is the word before its first. With zero points, the word before that is how often to add
    the sums that the columns start from.
    """

    first: Pointer
    stride: Int
    step_stride: int = 1
    triangle: bool = False
    """Each row is a word longer than the one before."""

    def distance(self, row: Int) -> Int:
        return row * self.stride + (row * (row - 1) // 2 if self.triangle else 0)

    def from_row(self, row: Int) -> Rows:
        return replace(self, first=self.first + self.distance(row), stride=self.stride + (row if self.triangle else 0))


@dataclass(frozen=True)
class Panel:
    """The side that is loaded as vectors: a step's words are side by side, at `first + step * stride`.

    With int8, the two steps before the first hold the columns' scales and the sums to start from.
    """

    first: Pointer
    stride: Int


Mask = Callable[[int, Value], Value]
"""Whether a row of the tile takes a step of the reduction."""


def emit_tile(
    code: Code,
    tile: RegisterTile,
    rows: Rows,
    panel: Panel,
    steps: Steps,
    result: Panel,
    *,
    mask: Mask | None = None,
    ahead: Sequence[Callable[[Int], Pointer]] = (),
    alone: Value | None = None,
) -> None:
    """Multiply a few rows by a panel, in registers, and store the sums as float32.

    for k in core:
        for r in range(tile.rows):           # unrolled
            sums[r, :] += rows[r, k] * panel[k, :]
    for k in edges:                          # the same, for the rows whose condition holds
    """
    kernel, packing, lanes, unroll = tile.kernel, tile.kernel.packing, tile.lanes, tile.unroll
    code.free_registers()
    left, right = code.pin(rows.first), code.pin(panel.first)
    columns = range(0, tile.width, lanes)
    zeros = [
        code.load(right + (column - panel.stride), lanes).bits_as("int32") if packing.scaled else value_of(0.0)
        for column in columns
    ]
    sums = [[code.variable(zero, lanes) for zero in zeros] for _ in range(tile.rows)]

    def accumulate(row: Sequence[Variable], word: Value, vectors: Sequence[Value]) -> None:
        for total, vector in zip(row, vectors, strict=True):
            total.set(dot(kernel.instruction, total.peek(), word, vector))

    def load(step: Int) -> tuple[list[Value], Pointer]:
        here = code.pin(right + step * panel.stride)
        return [code.load(here + column, lanes) for column in columns], code.pin(left + step * rows.step_stride)

    def load_row(r: int, step: Int, count: int) -> Value:
        return code.load(left + step + rows.distance(r), count)

    def load_columns(step: Int, v: int) -> Value:
        return code.load(right + step * panel.stride + v * lanes, lanes)

    def fetch(step: Int) -> None:
        for address in ahead:
            code.prefetch(address(step))

    def take(step: Int) -> None:
        vectors, words = load(step)
        fetch(step)
        for r, row in enumerate(sums):
            accumulate(row, code.load(words + rows.distance(r)), vectors)

    def take_pair(instruction: Instruction, step: Int) -> None:
        (vectors, words), (next_vectors, next_words) = load(step), load(step + 1)
        fetch(step)
        for r, row in enumerate(sums):
            pair = [code.load(each + rows.distance(r)) for each in (words, next_words)]
            for total, *both in zip(row, vectors, next_vectors, strict=True):
                total.set(dot_pair(instruction, total.peek(), pair, both))

    start = steps.core_start
    if kernel.in_squares:
        start = neon.take_in_squares(code, tile, sums, load_row, load_columns, steps.core_stop, fetch)
    elif kernel.in_pairs:
        assert start == 0, "the columns' scales leave room in words 2n and 2n + 1, and in no other pair"
        start = code.let(steps.core_stop - steps.core_stop % (2 * unroll))
        with code.loop(0, start, 2 * unroll) as step:
            for extra in range(0, 2 * unroll, 2):
                take_pair(kernel.in_pairs, step + extra)
    elif tile.streams > 1 and alone is not None:
        # A core fetches far more from memory for several streams than for one, but reads its caches best in order.
        part = code.let(select(alone, (steps.core_stop - start) // tile.streams, 0))
        with code.loop(start, start + part) as first, code.loop(0, tile.streams) as stream:
            take(code.let(first + stream * part))
        start = code.let(start + part * tile.streams)
    elif unroll > 1:
        by_lane = kernel.by_lane and rows.step_stride == 1 and neon.holds_rows(tile)
        rest = code.let(steps.core_stop - (steps.core_stop - start) % unroll)
        with code.loop(start, rest, unroll) as step:
            if by_lane:
                for extra in range(unroll):
                    fetch(step + extra)
                neon.take_by_lane(code, tile, sums, load_row, load_columns, step)
            else:
                for extra in range(unroll):
                    take(step + extra)
        start = rest
    if not (isinstance(start, int) and start == steps.core_stop):
        with code.loop(start, steps.core_stop) as step:
            take(step)

    if mask:
        with steps.edges(code) as step:
            vectors, words = load(step)
            for r, row in enumerate(sums):
                if packing.depth == 1:
                    with code.when(mask(r, step)):
                        accumulate(row, code.load(words + rows.distance(r)), vectors)
                    continue
                # Zero times NaN is NaN, so an excluded half of a word is cleared on both sides.
                keep = code.let(
                    (select(mask(r, step * 2), 0xFFFF, 0) | select(mask(r, step * 2 + 1), -0x10000, 0)).cast("int32")
                )
                word, *kept = (
                    (x.bits_as("int32") & keep).bits_as("float32")
                    for x in (code.load(words + rows.distance(r)), *vectors)
                )
                with code.when(compare("!=", keep, 0)):
                    accumulate(row, word, kept)

    stored = code.pin(result.first)
    for r, row in enumerate(sums):
        for column, total in zip(columns, row, strict=True):
            value = total.peek()
            if packing.scaled:
                value = value.cast("float32")
                if packing.zero_points:
                    first_sums = code.load(right + (column - panel.stride), lanes).bits_as("int32").cast("float32")
                    value = multiply_add(first_sums, code.load(left + (r * rows.stride - 2)).spread(lanes), value)
                scales = code.load(right + (column - 2 * panel.stride), lanes) * code.load(left + (r * rows.stride - 1))
                value = value * scales
            code.store(stored + (r * result.stride + column), value)


def each_size(code: Code, size: Int, sizes: Sequence[int], emit: Callable[[int], None]) -> None:
    """Emit code for each size, and run the first that is at least `size`."""
    if len(sizes) == 1:
        emit(sizes[0])
        return
    with code.when(size > sizes[-2]):
        emit(sizes[-1])
    with code.otherwise():
        each_size(code, size, sizes[:-1], emit)


@contextmanager
def row_tiles(code: Code, rows: Span, tile: RegisterTile) -> Iterator[tuple[Span, Value]]:
    """A loop over the tiles of these rows, and their numbers. Unless rows are padded, each height has code.

    The last two tiles share their rows evenly if they can, since a tile of one or two rows would mostly wait.
    """
    step = tile.tail_step
    position, number = code.variable(rows[0]), code.variable(0)
    with code.repeat(position, rows[1]):
        row = position.get()
        left = code.let(rows[1] - row)
        if step == 1:
            height = select(left < 2 * tile.rows, select(left > tile.rows, (left + 1) // 2, left), tile.rows)
        else:
            short = left if tile.padded else select(left >= step, left // step * step, 1)
            height = select(left >= tile.rows, tile.rows, short)
        position.set(row + height)
        yield (row, position.get()), number.get()
        number.set(number.get() + 1)


def row_mask(scope: Scope, condition: Expr, row_index: str, rows: Span, step_index: str, offered: Span) -> Mask:
    """A condition as a tile's mask. Rows and steps past the end are never put to it, since it may read memory."""

    def mask(r: int, step: Value) -> Value:
        at = {row_index: least(rows[0] + r, rows[1] - 1), step_index: least(offered[0] + step, offered[1] - 1)}
        return scope.at(at).test(condition)

    return mask
