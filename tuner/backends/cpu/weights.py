"""Columns that are made of weights alone. They are packed once, by `bind`, or else at the start of each call."""

from __future__ import annotations

import math

from tuner.backends.codegen.tir import Int, Span, Value
from tuner.backends.cpu.llvm import Pointer, least
from tuner.backends.cpu.nodes import PanelsLoad, QuantisedLoad
from tuner.backends.cpu.packing import Packer
from tuner.backends.cpu.quantised_panels import pack_panel
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel
from tuner.lowering.algebra import reads
from tuner.lowering.definitions import Symbols
from tuner.ops.ir import free_indices


class PackedWeights:
    """The layout is [segment][outer indices][block of the depth][panel][step][column]."""

    def __init__(self, symbols: Symbols, load: PanelsLoad, offset: int) -> None:
        self.load, self.width, self.offset = load, load.tile.width, offset
        columns, program = load.operand, symbols.program
        self.sources = sorted({read.tensor for read in reads(columns.term)})
        per_segment = any(program.layout(program.tensor(name)) == "per_segment" for name in self.sources)
        self.copies = (program.segments or 1) if per_segment else 1
        self.outer = sorted(free_indices(columns.term) - {columns.index, columns.depth})
        self.sizes = {name: symbols.dims[name].size or 1 for name in (*self.outer, columns.index, columns.depth)}
        self.panels = math.ceil(self.sizes[columns.index] / self.width)
        self.blocks = math.ceil(self.sizes[columns.depth] / load.depth)
        matrices = self.copies * math.prod(self.sizes[name] for name in self.outer)
        self.words = matrices * self.blocks * self.panels * load.panel_words

    def panel(self, scope: Scope, packed: Pointer, first_column: Int, first_step: Int) -> Panel:
        place: Int = scope.segment.index if self.copies > 1 else 0
        for name in self.outer:
            place = place * self.sizes[name] + scope.indices[name]
        place = (place * self.blocks + first_step // self.load.depth) * self.panels + first_column // self.width
        start = self.offset + self.load.header
        return Panel(scope.code.pin(packed + (place * self.load.panel_words + start)), self.width)

    def emit(self, scope: Scope, packed: Pointer) -> None:
        code, load = scope.code, self.load
        first, last = scope.span(load.operand.index)
        depth = self.sizes[load.operand.depth]
        with (
            scope.loops(self.outer) as inner,
            code.loop(first, last, self.width) as column,
            code.loop(0, depth, load.depth) as step,
        ):
            spans = (column, least(column + self.width, last)), (step, least(step + load.depth, depth))
            panel = self.panel(inner, packed, column, step)
            if isinstance(load, QuantisedLoad):
                pack_panel(inner, load, panel.first, *spans)
            elif load.tile.kernel.packing.scaled and self.blocks > 1:
                self._share_scales(inner, packed, spans[0], step)
                Packer(inner, load, *spans).to_panels(panel, load, has_scales=True)
            else:
                Packer(inner, load, *spans).to_panels(panel, load)

    def _share_scales(self, scope: Scope, packed: Pointer, columns: Span, step: Value) -> None:
        """A column has one scale for all its blocks, so weights that were rounded ahead stay so under any schedule."""
        code, load, lanes = scope.code, self.load, self.load.tile.lanes
        first, own = (self.panel(scope, packed, columns[0], each) for each in (0, step))
        with code.when(step <= 0):
            Packer(scope, load, columns, (0, self.sizes[load.operand.depth])).panel_scales(first, load)
        for place in range(-2 * self.width, -self.width, lanes):
            code.store(own.first + place, code.load(first.first + place, lanes))
