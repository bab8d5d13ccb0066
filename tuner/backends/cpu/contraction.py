"""A matrix product with its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from tuner.backends.codegen.tir import Int, Span, Value, select, value_of
from tuner.backends.cpu.folding import TileFolder
from tuner.backends.cpu.llvm import Pointer, greatest, least
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import SHALLOW, PanelsLoad, TileDot
from tuner.backends.cpu.products import ProductEmitter
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel, Rows, row_tiles
from tuner.backends.cpu.weights import PackedWeights
from tuner.lowering.algebra import reads
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Operand
from tuner.lowering.tiles import Fold, Loop, Node, Store, TiledStage, find

_FETCH_RATE = 4
"""Elements of the next segment that are fetched at each step of a tile."""


class ContractionEmitter(ProductEmitter):
    """
    for panel, tile of rows:           # or the other way round
        sums = tile(rows, panel)
        add the earlier blocks' sums; after the last block of the depth, store value(sums)
    """

    def __init__(
        self,
        scope: Scope,
        tiled: TiledStage,
        allocator: ScratchAllocator,
        weights: PackedWeights | None,
        packed: Pointer,
    ):
        super().__init__(scope, tiled)
        [self.dot] = find(tiled.body, TileDot)
        [self.store] = find(tiled.body, Store)
        [self.columns] = find(tiled.body, PanelsLoad)
        self.tile, self.weights, self.packed = self.dot.tile, weights, packed
        self.row_block = self.loads[self.dot.rows].items
        self.first: Value | bool = True
        self.last: Value | bool = True
        """Whether the current block of the depth is the first, and the last."""
        spills = any(loop.index == self.dot.rows.depth for loop in find(tiled.body, Loop))
        self.sums = Panel(allocator.take(self.tile.rows * self.tile.width), self.tile.width)
        self.partial = allocator.take(self.row_block * self.columns.items if spills else 0)
        folds = find(tiled.body, Fold)
        self.folder = TileFolder(scope, folds[0].reduction, self.dot, self.loads, allocator) if folds else None
        self.reserve(allocator, (load for load in self.loads.values() if load.place == "scratch"))

    def emit_blocks(self, blocks: Mapping[str, Span], body: Sequence[Node]) -> None:
        if self.dot.columns.index in blocks:
            self.fetched = self.code.variable(0)
        super().emit_blocks(blocks, body)

    def emit_reduction(self, loop: Loop) -> None:
        if self.folder and loop.index == self.folder.reduction.index:
            self._emit_folded_blocks(loop, self.folder)
            return
        code, depth = self.code, self.block(loop.index)[1]
        needed = self.band(loop.condition, self.dot.rows, self.block(self.dot.rows.index))
        start = code.let(needed.start // loop.block * loop.block)
        # With nothing to sum, one empty block still stores the zeros.
        with code.loop(start, greatest(needed.stop, start + 1), loop.block) as step:
            stop = code.let(least(step + loop.block, depth if self.weights else needed.stop))
            self.first, self.last = step <= start, step + loop.block >= needed.stop
            self.emit_blocks({loop.index: (step, stop)}, loop.body)

    def _emit_folded_blocks(self, loop: Loop, folder: TileFolder) -> None:
        kept, extent = self.block(folder.kept), self.block(loop.index)[1]
        folder.start(kept)
        with self.code.loop(0, extent, loop.block) as first:
            self.emit_blocks({loop.index: (first, self.code.let(least(first + loop.block, extent)))}, loop.body)
            folder.end_block(kept)

    def emit_operation(self, node: Node) -> None:
        if self.folder and isinstance(node, Store):
            self.folder.store(self.scope, self.block(self.folder.kept), node)
            return
        code, tile = self.code, self.tile
        rows, columns = self.block(self.dot.rows.index), self.block(self.dot.columns.index)
        if self.dot.stationary == "rows":
            with code.loop(*columns, tile.width) as column, row_tiles(code, rows, tile) as (span, number):
                self._emit_tile(span, column, number)
        else:
            with row_tiles(code, rows, tile) as (span, number), code.loop(*columns, tile.width) as column:
                self._emit_tile(span, column, number)

    def panel(self, operand: Operand, column: Int) -> Panel:
        if self.weights:
            return self.weights.panel(self.scope, self.packed, column, self.block(operand.depth)[0])
        return super().panel(operand, column)

    def _emit_tile(self, span: Span, column: Value, number: Value) -> None:
        dot = self.dot
        if "result" in dot.prefetch and not self.folder:
            self._fetch_result(span, column)
        rows = self.rows.from_row(span[0] - self.block(dot.rows.index)[0])
        panel, words = self.panel(dot.columns, column), self.words(dot, span)
        first, stop = self.block(dot.rows.index)
        alone = value_of(stop - first) <= self.tile.rows
        ahead = list(self._ahead(rows, panel, number, words[0].stop, alone))
        self.each_width(
            dot, column, lambda tile: self.multiply(tile, span, rows, panel, words, self.sums, ahead, alone)
        )
        self.finish(span, column)

    def _ahead(
        self, rows: Rows, panel: Panel, number: Value, steps: Int, alone: Value
    ) -> Iterator[Callable[[Int], Pointer]]:
        """The addresses to fetch at each step of a tile."""
        code, tile, panel_words = self.code, self.tile, self.columns.panel_words
        if "next panel" in self.dot.prefetch:
            share = min(16, tile.width)
            turn = least(number, tile.width // share - 1) * (panel_words * share // tile.width)
            next_panel = code.pin(panel.first + (panel_words + turn))
            if tile.streams > 1:  # One tile alone has nothing to hide a fetch behind, and its streams do better.
                pace = code.let(select(alone, 0, share))
                yield lambda step: next_panel + step * pace
            else:
                yield lambda step: next_panel + step * share
        if "next rows" in self.dot.prefetch:
            next_rows = code.pin(rows.from_row(tile.rows).first)
            yield lambda step: next_rows + ((step & (7 if tile.rows <= 8 else 15)) * rows.stride + step)
        if "next segment" in self.dot.prefetch:
            # The next segment's columns lie just past these, and nothing else would compute while they are packed.
            tensor = reads(self.dot.columns.term)[0].tensor
            size, fetched = self.scope.segment.elements(tensor), self.fetched.get()
            next_columns = code.pin(self.scope.storage[tensor].base + (size + least(fetched, 2 * size)))
            self.fetched.set(fetched + steps * _FETCH_RATE)
            yield lambda step: next_columns + step * _FETCH_RATE

    def _fetch_result(self, rows: Span, column: Value) -> None:
        """Where a tile will be stored, and a register more, since its rows may start anywhere in a cache line."""
        dot, span = self.dot, (column, column + (self.tile.width + self.tile.lanes))
        with self.code.when(self.last), self.code.loop(*rows) as row:
            self.scope.at({dot.rows.index: row}).prefetch(read_of(self.store.target), dot.columns.index, span)

    def finish(self, span: Span, first_column: Value) -> None:
        """After a shallow tile, a loop and a mask for each vector would cost as much as the multiplying did."""
        code, tile = self.code, self.tile
        width = code.let(least(self.block(self.dot.columns.index)[1] - first_column, tile.width))
        size = self.scope.segment.symbols.dims[self.dot.columns.index].size or tile.width
        unrolls = self.columns.depth <= SHALLOW and tile.vectors > 1 and size >= tile.width
        if unrolls:
            with code.when(width >= tile.width), code.loop(*span) as row:
                self._finish_vectors(span, row, first_column, [(at, None) for at in range(0, tile.width, tile.lanes)])
        if unrolls and self.scope.is_whole(self.dot.columns.index, tile.width):
            return
        others = code.otherwise() if unrolls else nullcontext()
        with others, code.loop(*span) as row, code.loop(0, width, tile.lanes) as column:
            count = self.scope.remaining(self.dot.columns.index, tile.lanes, width - column)
            self._finish_vectors(span, row, first_column, [(column, count)])

    def _finish_vectors(
        self, span: Span, row: Value, first_column: Value, vectors: Sequence[tuple[Int, Int | None]]
    ) -> None:
        """Each vector is its column in the tile, and how many of its lanes are real."""
        code, dot, lanes, width = self.code, self.dot, self.tile.lanes, self.tile.width
        place = row - self.block(dot.rows.index)[0], first_column - self.block(dot.columns.index)[0]
        sums = code.pin(self.sums.first + (row - span[0]) * width)
        partial = code.pin(self.partial + (place[1] * self.row_block + place[0] * width))
        totals = [code.variable(code.load(sums + column, lanes)) for column, _ in vectors]
        if isinstance(self.first, Value):
            with code.when(~self.first):
                for total, (column, _) in zip(totals, vectors, strict=True):
                    total.set(total.get() + code.load(partial + column, lanes))
        with code.when(self.last):
            outer = replace(self.scope.at({dot.rows.index: row}), total_is_rough=self.tile.kernel.packing.scaled)
            scopes = [outer.across(dot.columns.index, first_column + at, lanes, count) for at, count in vectors]
            if self.folder:
                self.folder.add(scopes, [total.get() for total in totals], place[0], place[1] + vectors[0][0])
            else:
                for scope, total in zip(scopes, totals, strict=True):
                    scope.write(self.store.target, scope.with_total(total.get()).number(self.store.value))
        with code.otherwise():
            for total, (column, _) in zip(totals, vectors, strict=True):
                code.store(partial + column, total.get())
