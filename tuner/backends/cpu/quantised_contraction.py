"""A product with stored integers. A group's sums are exact in the integers' own size, and are then scaled."""

from __future__ import annotations

from collections.abc import Callable

from tuner.backends.codegen.tir import Int, Value, select, value_of
from tuner.backends.cpu.contraction import ContractionEmitter
from tuner.backends.cpu.dots import dot
from tuner.backends.cpu.llvm import Pointer, call, first_lanes, multiply_add
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import QuantisedLoad
from tuner.backends.cpu.quantised_panels import unpacked
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel, each_size, row_tiles
from tuner.backends.cpu.weights import PackedWeights
from tuner.lowering.quantised import STEPS
from tuner.lowering.tiles import Node, Store, TiledStage

_HEIGHTS = (1, 2, 3, 4, 6, 8)


class QuantisedEmitter(ContractionEmitter):
    """
    for panel:
        if there are few rows:  for tile of rows: sums = tile(rows, the panel, unpacked in registers)
        else:                   unpack the panel into scratch;  for tile of rows: sums = tile(rows, scratch)
    """

    def __init__(
        self,
        scope: Scope,
        tiled: TiledStage,
        allocator: ScratchAllocator,
        weights: PackedWeights | None,
        packed: Pointer,
    ):
        super().__init__(scope, tiled, allocator, weights, packed)
        assert isinstance(self.columns, QuantisedLoad)
        self.load, self.packing = self.columns, self.tile.kernel.packing
        self.registers = scope.segment.plan.isa.registers // 2
        """For the sums of a tile that also unpacks."""
        self.heights = [height for height in _HEIGHTS if 2 * height <= self.registers]
        self.sums = Panel(allocator.take(max(self.tile.rows, *self.heights) * self.tile.width), self.tile.width)
        self.scratch = allocator.take(self.load.depth_words * self.tile.width)
        self.most_groups = self.load.depth // self.load.form.group
        self.corrections = allocator.take((self.row_block + self.tile.rows) * self.most_groups).as_kind("int32")
        """By row and group, what takes the columns' raise out of a sum."""

    def emit_operation(self, node: Node) -> None:
        if isinstance(node, Store):
            super().emit_operation(node)
            return
        code, tile = self.code, self.tile
        rows, steps = self.block(self.dot.rows.index), self.block(self.dot.rows.depth)
        groups = code.let((steps[1] - steps[0]) // self.load.form.group)
        if self.load.raised_by:
            self._find_corrections(rows[1] - rows[0], groups)
        with code.loop(*self.block(self.dot.columns.index), tile.width) as column:
            panel = self.panel(self.dot.columns, column).first
            with code.when(value_of(rows[1] - rows[0]) <= self.load.few_rows):
                position = code.variable(rows[0])
                with code.repeat(position, rows[1]):
                    first, height = position.get(), value_of(1)
                    for each in self.heights[1:]:
                        height = code.let(select(rows[1] - first >= each, each, height))
                    position.set(first + height)
                    own = code.let(first - rows[0])
                    each_size(code, height, self.heights, lambda count: self._few_rows(own, count, panel, groups))
                    self.finish((first, position.get()), column)
            with code.otherwise():
                self._unpack(panel, groups)
                with row_tiles(code, rows, tile) as (span, _):
                    top = code.let(span[0] - rows[0])
                    each_size(code, span[1] - span[0], tile.heights, lambda n: self._many_rows(top, n, panel, groups))
                    self.finish(span, column)

    def _find_corrections(self, rows: Int, groups: Int) -> None:
        code, lanes, words = self.code, self.tile.lanes, self.load.form.group // self.packing.depth
        raised = value_of(self.load.raised_by * 0x01010101, "int32", lanes)
        with code.loop(0, rows) as row, code.loop(0, groups) as group:
            first, total = code.pin(self.rows.from_row(row).first + group * words), value_of(0, "int32", lanes)
            for at in range(0, words, lanes):
                own = code.load(first + at, lanes, first_lanes(words - at, lanes) if at + lanes > words else None)
                total = code.let(dot(self.tile.kernel.instruction, total, own, raised))
            code.store(
                self.corrections + (row * self.most_groups + group), 0 - call("vector.reduce.add", "int32", 1, total)
            )

    def _stored(self, group: Pointer, number: Int, column: Int) -> list[Value]:
        """A register of columns, for the number-th `STEPS` steps of a group."""
        code, tile, count = self.code, self.tile, self.load.form.bits // 4
        first = code.pin(group.as_kind("int32") + (number * count * tile.width + column + self.load.group_header))
        for word in range(count):
            code.prefetch_stream(first + word * tile.width, tile.lanes)
        return [code.load(first + word * tile.width, tile.lanes) for word in range(count)]

    def _unpack(self, panel: Pointer, groups: Int) -> None:
        code, tile, words = self.code, self.tile, STEPS // self.packing.depth
        turns = self.load.form.group // STEPS
        with code.loop(0, groups) as group, code.loop(0, turns) as number:
            line = code.pin(self.scratch + (group * turns + number) * words * tile.width)
            for column in range(0, tile.width, tile.lanes):
                stored = self._stored(panel + group * self.load.group_words, number, column)
                for word in range(words):
                    code.store(line + (word * tile.width + column), unpacked(code, self.load, stored, word))

    def _few_rows(self, first_row: Int, height: int, panel: Pointer, groups: Int) -> None:
        code, tile = self.code, self.tile
        vectors = max(n for n in range(1, tile.vectors + 1) if tile.vectors % n == 0 and n * height <= self.registers)
        with code.loop(0, tile.width, vectors * tile.lanes) as first:

            def columns(group: Value, number: Value) -> Callable[[int, int], Value]:
                start = panel + group * self.load.group_words
                stored = [self._stored(start, number, first + v * tile.lanes) for v in range(vectors)]
                return lambda word, v: unpacked(code, self.load, stored[v], word)

            shape = height, vectors, STEPS // self.packing.depth
            self._tile(first_row, shape, panel + first, groups, columns, self.sums.first + first)

    def _many_rows(self, first_row: Int, height: int, panel: Pointer, groups: Int) -> None:
        code, tile, words = self.code, self.tile, self.load.form.group // self.packing.depth
        unroll = tile.unroll if height == tile.rows and words % tile.unroll == 0 else 1

        def columns(group: Value, number: Value) -> Callable[[int, int], Value]:
            line = code.pin(self.scratch + (group * words + number * unroll) * tile.width)
            return lambda word, v: code.load(line + (word * tile.width + v * tile.lanes), tile.lanes)

        self._tile(first_row, (height, tile.vectors, unroll), panel, groups, columns, self.sums.first)

    def _tile(
        self,
        first_row: Int,
        shape: tuple[int, int, int],
        panel: Pointer,
        groups: Int,
        columns: Callable[[Value, Value], Callable[[int, int], Value]],
        result: Pointer,
    ) -> None:
        """`shape` is rows, registers, and words in a turn. `columns(group, turn)` gives those by word and register."""
        (height, vectors, turn), code, tile, lanes = shape, self.code, self.tile, self.tile.lanes
        rows, corrections = self.rows.from_row(first_row), code.pin(self.corrections + first_row * self.most_groups)
        left, result, words = code.pin(rows.first), code.pin(result), self.load.form.group // self.packing.depth
        places = [[result + (r * tile.width + v * lanes) for v in range(vectors)] for r in range(height)]
        for place in (place for row in places for place in row):
            code.store(place, value_of(0.0, lanes=lanes))
        code.free_registers()
        with code.loop(0, groups) as group:
            header = code.pin(panel + group * self.load.group_words)
            starts = [[value_of(0, "int32" if self.packing.scaled else "float32")] * vectors] * height
            if self.load.raised_by:
                starts = [[code.load(corrections + (group + r * self.most_groups))] * vectors for r in range(height)]
            elif self.packing.row_bias:
                biases = header.as_kind("int32") + tile.width
                starts = [[code.load(biases + v * lanes, lanes) for v in range(vectors)]] * height
            sums = [[code.variable(start, lanes) for start in row] for row in starts]
            with code.loop(0, words // turn) as number:
                column, first = columns(group, number), code.pin(left + (group * words + number * turn))
                for word in range(turn):
                    registers = [column(word, v) for v in range(vectors)]
                    for r, row in enumerate(sums):
                        value = code.load(first + (rows.distance(r) + word))
                        for total, register in zip(row, registers, strict=True):
                            total.set(dot(tile.kernel.instruction, total.peek(), value, register))
            for v in range(vectors):
                scales = code.load(header + v * lanes, lanes)
                for row, own in zip(sums, places, strict=True):
                    code.store(own[v], multiply_add(row[v].peek().cast("float32"), scales, code.load(own[v], lanes)))
        for r, own in enumerate(places if self.packing.scaled else ()):
            scale = code.load(left + (r * rows.stride - 1))
            for place in own:
                code.store(place, code.load(place, lanes) * scale)
