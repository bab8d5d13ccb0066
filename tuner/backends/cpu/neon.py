"""The register tile's main loop on NEON, which has no broadcast from memory but multiplies by a register's lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tuner.backends.codegen.tir import Int, Value
from tuner.backends.cpu import dots
from tuner.backends.cpu.llvm import Code, Variable
from tuner.backends.cpu.nodes import RegisterTile

_REGISTERS = 32

Sums = Sequence[Sequence[Variable]]
LoadRow = Callable[[int, Int, int], Value]
"""Words of a row of the tile, from a step on, and how many."""
LoadColumns = Callable[[Int, int], Value]
"""The panel's words at a step, for a vector of the tile."""


def holds_rows(tile: RegisterTile) -> bool:
    """Whether there is a register for each row, beside the sums and the two vectors of the panel in flight."""
    return tile.rows * (tile.vectors + 1) + 2 <= _REGISTERS


def take_by_lane(code: Code, tile: RegisterTile, sums: Sums, row: LoadRow, columns: LoadColumns, step: Int) -> None:
    """The steps of one unrolled turn, with one load for each row.

    words[r] = rows[r, step : step + count]
    for k in range(count), v in range(tile.vectors), r in range(tile.rows):      # unrolled
        sums[r, v] += words[r][k] * panel[step + k, v]
    """
    instruction, count = tile.kernel.by_lane, tile.unroll
    assert instruction
    words = [row(r, step, count) for r in range(tile.rows)]
    words = [word if count == tile.lanes else word.pick(range(tile.lanes), word) for word in words]
    for k in range(count):
        for v in range(tile.vectors):
            vector = columns(step + k, v)
            for word, totals in zip(words, sums, strict=True):
                totals[v].set(dots.dot(instruction, totals[v].peek(), word, vector, lane=k))


def take_in_squares(
    code: Code,
    tile: RegisterTile,
    sums: Sums,
    row: LoadRow,
    columns: LoadColumns,
    stop: Int,
    before: Callable[[Int], None],
) -> Int:
    """All whole pairs of steps, by a product of two rows and two columns. Returns the first step that is left.

    for k in range(0, stop - 1, 2):
        for r in range(0, tile.rows, 2), c in range(0, tile.width, 2):           # unrolled
            squares[r, c] += rows[r : r + 2, k : k + 2] @ panel[k : k + 2, c : c + 2]

    The panel is laid out by `side_by_side`. An odd last row is paired with itself.
    """
    instruction = tile.kernel.in_squares
    assert instruction
    pairs = [(r, min(r + 1, tile.rows - 1)) for r in range(0, tile.rows, 2)]
    squares = [
        [[code.variable(half) for half in _swap(a.get(), b.get())] for a, b in zip(sums[r], sums[s], strict=True)]
        for r, s in pairs
    ]
    rest = code.let(stop - stop % 2)
    with code.loop(0, rest, 2) as step:
        before(step)
        words = [code.let(row(r, step, 2).pick(range(4), row(s, step, 2))) for r, s in pairs]
        for v in range(tile.vectors):
            for half in range(2):
                vector = columns(step + half, v)
                for word, own in zip(words, squares, strict=True):
                    own[v][half].set(dots.dot(instruction, own[v][half].peek(), word, vector))
    for (r, s), own in zip(pairs, squares, strict=True):
        for v, (left, right) in enumerate(own):
            upper, lower = _swap(left.get(), right.get())
            sums[s][v].set(lower)
            sums[r][v].set(upper)
    return rest


def side_by_side(first: Value, second: Value) -> tuple[Value, Value]:
    """Two steps of four columns, as the two steps of the first two columns, and those of the other two."""
    return first.pick([0, 4, 1, 5], second), first.pick([2, 6, 3, 7], second)


def _swap(a: Value, b: Value) -> tuple[Value, Value]:
    """Two rows of four sums as two squares, or the other way round."""
    return a.pick([0, 1, 4, 5], b), a.pick([2, 3, 6, 7], b)
