"""A matrix product with its epilogue, blocked for the caches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from tuner.backends.cpu.memory import Arena
from tuner.backends.cpu.packing import (
    ROW_HEADER,
    Packer,
    loads_along_depth,
    panel_header,
    panel_size,
    row_stride,
    rows_in_place,
)
from tuner.backends.cpu.scope import Scope, Span
from tuner.backends.cpu.steps import Steps, steps_of
from tuner.backends.cpu.tile import Panel, Rows, each_size, emit_tile, row_mask, row_tiles
from tuner.backends.cpu.tir import Int, Pointer, Value, divide_up, greatest, least
from tuner.backends.cpu.weights import PackedWeights
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Contraction
from tuner.ops.ir import Read

_FETCH_RATE = 4
"""Elements of the next segment that are fetched at each step of a tile."""


class ContractionEmitter:
    """
    for row block, column block:
        for depth block:                       # those that the condition leaves
            pack the rows and the columns, unless they are read in place or were packed ahead
            for panel, tile of rows:           # or the other way round
                sums = tile(rows, panel)
                add the earlier blocks' sums; after the last block, store value(sums)
    """

    def __init__(self, scope: Scope, stage: Contraction, arena: Arena, weights: tuple[PackedWeights, Pointer] | None):
        self.scope, self.stage, self.weights = scope, stage, weights
        self.code, self.plan, self.settings = scope.code, scope.plan, scope.plan.settings
        self.tile = tile = self.plan.tile(stage)
        self.block = self.plan.depth_block(stage)
        self.one_block = (self.plan.dims[stage.rows.depth].size or self.block + 1) <= self.block
        self.padded = self.plan.packs_rows(stage)
        self.row_stride = row_stride(self.block, tile.lanes, tile.arithmetic)
        self.panel_words = panel_size(self.block, tile.width, tile.lanes, tile.arithmetic)
        self.streams = not weights and not loads_along_depth(self.plan.nest, stage.columns, prefer=False)
        """Whether each call copies the columns step by step, as from the `b` of a plain `a @ b`."""
        if self.streams:
            self.panel_words += tile.width  # or one step of every panel would fall in the same sets of the cache
        rows = self.settings.row_block
        self.sums = Panel(arena.take(tile.rows * tile.width), tile.width)
        self.partial = arena.take(0 if self.one_block else rows * self.plan.column_block)
        self.packed_rows = arena.take(ROW_HEADER + (rows + 16) * self.row_stride if self.padded else 0) + ROW_HEADER
        self.packed_columns = arena.take(0 if weights else self.settings.column_panels * self.panel_words)

    def emit(self) -> None:
        code, stage = self.code, self.stage
        outer = [name for name in stage.target.dims if name not in (stage.rows.index, stage.columns.index)]
        rows, columns = self.scope.span(stage.rows.index), self.scope.span(stage.columns.index)
        with (
            self.scope.loops(outer) as self.scope,
            code.loop(*rows, self.settings.row_block) as row,
            code.loop(*columns, self.plan.column_block) as column,
        ):
            self.fetched = code.variable(0)
            self.rows = row, code.let(least(row + self.settings.row_block, rows[1]))
            self.columns = column, code.let(least(column + self.plan.column_block, columns[1]))
            depth = self.scope.segment.extent(stage.rows.depth)
            if self.one_block:
                self._emit_block((0, depth), True, True)
                return
            needed = self._steps((0, depth), self.rows)
            start = code.let(needed.start // self.block * self.block)
            # With nothing to sum, one empty block still stores the zeros.
            with code.loop(start, greatest(needed.stop, start + 1), self.block) as step:
                limit = depth if self.weights else needed.stop
                stop = code.let(least(step + self.block, limit))
                self._emit_block((step, stop), step <= start, step + self.block >= needed.stop)

    def _steps(self, offered: Span, rows: Span) -> Steps:
        return steps_of(self.scope, self.stage.condition, self.stage.rows.depth, offered, self.stage.rows.index, rows)

    def _emit_block(self, steps: Span, first: Value | bool, last: Value | bool) -> None:
        code, scope, stage, tile = self.code, self.scope, self.stage, self.tile
        banded = stage.rows.depth if stage.condition else None
        if self.padded:
            rows = Rows(self.packed_rows, self.row_stride)
            Packer(scope, stage.rows, tile.arithmetic, self.rows, steps, banded).to_rows(rows)
        else:
            rows = rows_in_place(scope, stage.rows, tile.arithmetic, self.rows[0], steps[0])
        if not self.weights:
            packer = Packer(scope, stage.columns, tile.arithmetic, self.columns, steps, banded)
            packer.to_panels(self._panel(self.columns[0], steps[0]), self.panel_words, self.streams)

        def one_tile(row: Span, column: Value, number: Value) -> None:
            if self.streams and self.settings.prefetch:
                self._fetch_result(row, column, last)
            self._multiply(rows.from_row(row[0] - self.rows[0]), row, column, steps, number)
            self._finish(row, column, first, last)

        if self.settings.stationary == "rows":
            with code.loop(*self.columns, tile.width) as column, self._row_tiles() as (row, number):
                one_tile(row, column, number)
        else:
            with self._row_tiles() as (row, number), code.loop(*self.columns, tile.width) as column:
                one_tile(row, column, number)

    def _row_tiles(self) -> AbstractContextManager[tuple[Span, Value]]:
        return row_tiles(self.code, self.rows, self.tile, self.settings.tail_step, self.padded)

    def _panel(self, column: Int, first_step: Int) -> Panel:
        if self.weights:
            return self.weights[0].panel(self.scope, self.weights[1], column, first_step)
        place = (column - self.columns[0]) // self.tile.width * self.panel_words
        return Panel(
            self.packed_columns + (place + panel_header(self.tile.width, self.tile.arithmetic)), self.tile.width
        )

    def _multiply(self, rows: Rows, row: Span, column: Value, offered: Span, number: Value) -> None:
        code, stage, tile = self.code, self.stage, self.tile
        panel, depth = self._panel(column, offered[0]), tile.arithmetic.depth
        if stage.condition is None:
            words = code.let(divide_up(offered[1] - offered[0], depth))
            steps, mask = Steps(0, 0, words, words), None
        else:
            steps = self._steps(offered, row).in_words(code, offered[0], depth)
            mask = row_mask(self.scope, stage.condition, stage.rows.index, row, stage.rows.depth, offered)
        ahead = list(self._ahead(rows, panel, number, steps.stop)) if self.settings.prefetch else []

        def variant(height: int, vectors: int) -> None:
            shape = replace(tile, rows=height, vectors=vectors)
            unroll = self.settings.unroll if shape == tile else 1
            emit_tile(code, shape, rows, panel, steps, self.sums, mask=mask, unroll=unroll, ahead=ahead)

        heights = tile.heights(self.settings.tail_step, self.padded)
        widths = tile.widths(self.plan.dims[stage.columns.index].size)
        needed = code.let(divide_up(self.columns[1] - column, tile.lanes))
        each_size(code, needed, widths, lambda v: each_size(code, row[1] - row[0], heights, lambda h: variant(h, v)))

    def _ahead(self, rows: Rows, panel: Panel, number: Value, steps: Int) -> Iterator[Callable[[Int], Pointer]]:
        """What streams from memory is fetched while the tiles before it compute, a little at each step."""
        code, tile, columns = self.code, self.tile, self.stage.columns.term
        if self.weights and self.settings.stationary == "rows":
            share = min(16, tile.width)
            turn = least(number, tile.width // share - 1) * (self.panel_words * share // tile.width)
            next_panel = code.pin(panel.first + (self.panel_words + turn))
            yield lambda step: next_panel + step * share
        elif not self.padded:
            next_rows = code.pin(rows.from_row(tile.rows).first)
            yield lambda step: next_rows + ((step & (7 if tile.rows <= 8 else 15)) * rows.stride + step)
        if isinstance(columns, Read) and self.plan.follows_on(columns.tensor):
            # The next segment's columns lie just past these, and nothing else would compute while they are packed.
            size, fetched = self.scope.segment.elements(columns.tensor), self.fetched.get()
            next_columns = code.pin(self.scope.storage[columns.tensor].base + (size + least(fetched, 2 * size)))
            self.fetched.set(fetched + steps * _FETCH_RATE)
            yield lambda step: next_columns + step * _FETCH_RATE

    def _fetch_result(self, rows: Span, column: Value, last: Value | bool) -> None:
        """Where a tile will be stored, and a register more, since its rows may start anywhere in a cache line."""
        stage, span = self.stage, (column, column + (self.tile.width + self.tile.lanes))
        with self.code.when(last), self.code.loop(*rows) as row:
            self.scope.at({stage.rows.index: row}).prefetch(read_of(stage.target), stage.columns.index, span)

    def _finish(self, rows: Span, first_column: Value, first: Value | bool, last: Value | bool) -> None:
        code, stage, lanes = self.code, self.stage, self.tile.lanes
        width = code.let(least(self.columns[1] - first_column, self.tile.width))
        with code.loop(*rows) as row, code.loop(0, width, lanes) as column:
            total = code.variable(code.load(self.sums.first + ((row - rows[0]) * self.tile.width + column), lanes))
            place = (first_column - self.columns[0]) * self.settings.row_block + (row - self.rows[0]) * self.tile.width
            partial = self.partial + (place + column)
            if isinstance(first, Value):
                with code.when(~first):
                    total.set(total.get() + code.load(partial, lanes))
            with code.when(last):
                count = self.scope.remaining(stage.columns.index, lanes, width - column)
                scope = self.scope.at({stage.rows.index: row})
                scope = scope.across(stage.columns.index, first_column + column, lanes, count).with_total(total.get())
                scope.write(stage.target, scope.number(stage.value))
            with code.otherwise():
                code.store(partial, total.get())
