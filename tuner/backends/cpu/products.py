"""What the emitters of products share: they follow a stage's tile IR, keeping the current block of each index."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from tuner.backends.codegen.tir import Int, Span, Value, divide_up
from tuner.backends.cpu.llvm import Pointer, least
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import ROW_HEADER, BlockLoad, PanelsLoad, RegisterTile, RowsLoad, TileDot
from tuner.backends.cpu.packing import Packer, rows_in_place
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.steps import Steps, steps_of
from tuner.backends.cpu.tile import Mask, Panel, Rows, each_size, emit_tile, row_mask
from tuner.lowering.algebra import reads
from tuner.lowering.stages import Operand
from tuner.lowering.tiles import Loop, Node, TiledStage, find
from tuner.ops.ir import Expr


class ProductEmitter(ABC):
    def __init__(self, scope: Scope, tiled: TiledStage) -> None:
        self.scope, self.code, self.tiled = scope, scope.code, tiled
        self.loads = {load.operand: load for load in find(tiled.body, BlockLoad)}
        self.rows: Rows
        """The side that was last loaded to be broadcast."""
        self._buffers: dict[Operand, Pointer] = {}
        self._blocks: dict[str, list[Span]] = {}

    @abstractmethod
    def emit_reduction(self, loop: Loop) -> None:
        """A loop over the blocks of the index that the stage sums over."""

    @abstractmethod
    def emit_operation(self, node: Node) -> None:
        """Whatever is neither a loop nor a load."""

    def reserve(self, allocator: ScratchAllocator, loads: Iterable[BlockLoad]) -> None:
        for load in loads:
            self._buffers[load.operand] = allocator.take(load.words)

    def emit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            match node:
                case Loop() if node.index in self.tiled.stage.reduced:
                    self.emit_reduction(node)
                case Loop():
                    self._emit_loops(node)
                case RowsLoad() | PanelsLoad():
                    self.emit_load(node)
                case _:
                    self.emit_operation(node)

    def _emit_loops(self, loop: Loop, opened: tuple[tuple[Loop, Value], ...] = ()) -> None:
        """A perfect nest of loops over the result. The ends of their blocks are found inside the innermost."""
        with self.code.loop(*self.block(loop.index), loop.block) as first:
            if loop.block == 1:
                self.scope = self.scope.at({loop.index: first})
            else:
                opened = (*opened, (loop, first))
            match loop.body:
                case [Loop() as inner] if inner.index not in self.tiled.stage.reduced:
                    self._emit_loops(inner, opened)
                case body:
                    self.emit_blocks({each.index: self._block_at(each, start) for each, start in opened}, body)

    def _block_at(self, loop: Loop, start: Value) -> Span:
        return start, self.code.let(least(start + loop.block, self.block(loop.index)[1]))

    def emit_blocks(self, blocks: Mapping[str, Span], body: Sequence[Node]) -> None:
        for index, block in blocks.items():
            self._blocks.setdefault(index, []).append(block)
        self.emit(body)
        for index in blocks:
            self._blocks[index].pop()

    def block(self, index: str, level: int = -1) -> Span:
        """The index's current block: by default the innermost loop's, and with a level of 0 the outermost's."""
        if self._blocks.get(index):
            return self._blocks[index][level]
        return (0, self.scope.extent(index)) if index in self.tiled.stage.reduced else self.scope.span(index)

    def emit_load(self, load: RowsLoad | PanelsLoad) -> None:
        items, steps = self.block(load.operand.index), self.block(load.operand.depth)
        if isinstance(load, PanelsLoad):
            if load.place == "scratch":
                Packer(self.scope, load, items, steps).to_panels(self.panel(load.operand, items[0]), load)
        elif load.place == "scratch":
            self.rows = Rows(self._buffers[load.operand] + ROW_HEADER, load.stride)
            Packer(self.scope, load, items, steps).to_rows(self.rows)
        else:
            self.rows = rows_in_place(self.scope, load, items[0], steps[0])

    def panel(self, operand: Operand, column: Int) -> Panel:
        """The loaded panel that starts at this column."""
        load, width = self.loads[operand], self.loads[operand].tile.width
        assert isinstance(load, PanelsLoad)
        if load.place == "in place":
            read = reads(operand.term)[0]
            first = self.scope.at({operand.index: column, operand.depth: self.block(operand.depth)[0]}).address(read)
            return Panel(first, self.scope.stride(read, operand.depth))
        place = (column - self.block(operand.index, 0)[0]) // width * load.panel_words
        return Panel(self._buffers[operand] + (place + load.header), width)

    def band(self, condition: Expr | None, operand: Operand, rows: Span) -> Steps:
        """Of the current block of the reduction, the steps that the condition leaves to these rows."""
        return steps_of(self.scope, condition, operand.depth, self.block(operand.depth), operand.index, rows)

    def words(self, dot: TileDot, rows: Span) -> tuple[Steps, Mask | None]:
        """The words of the current block that a tile of these rows takes, and the mask for those at the edges."""
        offered, depth = self.block(dot.rows.depth), dot.tile.kernel.packing.depth
        if dot.condition is None:
            count = self.code.let(divide_up(offered[1] - offered[0], depth))
            return Steps(0, 0, count, count), None
        mask = row_mask(self.scope, dot.condition, dot.rows.index, rows, dot.rows.depth, offered)
        return self.band(dot.condition, dot.rows, rows).in_words(self.code, offered[0], depth), mask

    def each_width(self, dot: TileDot, column: Int, emit: Callable[[RegisterTile], None]) -> None:
        """Run the code for a tile that is just wide enough for the panel at this column."""
        tile, size = dot.tile, self.scope.segment.symbols.dims[dot.columns.index].size
        needed = self.code.let(divide_up(self.block(dot.columns.index)[1] - column, tile.lanes))
        if dot.narrows:
            each_size(self.code, needed, tile.widths(None), lambda vectors: emit(tile.narrowed(vectors)))
        else:
            each_size(self.code, needed, tile.widths(size), lambda vectors: emit(tile.resized(tile.rows, vectors)))

    def multiply(
        self,
        tile: RegisterTile,
        span: Span,
        rows: Rows,
        panel: Panel,
        words: tuple[Steps, Mask | None],
        result: Panel,
        ahead: Sequence[Callable[[Int], Pointer]] = (),
        alone: Value | None = None,
    ) -> None:
        """Run the code for a tile that is just tall enough for the span. If `alone`, no other tile has this panel."""
        steps, mask = words

        def with_height(height: int) -> None:
            resized = tile.resized(height, tile.vectors)
            emit_tile(self.code, resized, rows, panel, steps, result, mask=mask, ahead=ahead, alone=alone)

        each_size(self.code, span[1] - span[0], tile.heights, with_height)
