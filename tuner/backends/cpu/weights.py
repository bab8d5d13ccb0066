"""Columns that are made of weights alone. They are packed once, by `bind`, or else at the start of each call."""

from __future__ import annotations

import math

from tuner.backends.cpu.packing import Packer, panel_header, panel_size
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel
from tuner.backends.cpu.tir import Int, Pointer, least
from tuner.lowering.algebra import reads
from tuner.lowering.stages import Contraction
from tuner.ops.ir import free_indices


class PackedWeights:
    """The layout is [segment][outer indices][block of the depth][panel][step][column]."""

    def __init__(self, plan: Plan, stage: Contraction, offset: int) -> None:
        self.stage, self.tile, self.offset = stage, plan.tile(stage), offset
        columns, program = stage.columns, plan.program
        self.sources = sorted({read.tensor for read in reads(columns.term)})
        per_segment = any(program.layout(program.tensor(name)) == "per_segment" for name in self.sources)
        self.copies = (program.segments or 1) if per_segment else 1
        outer = sorted(free_indices(columns.term) - {columns.index, columns.depth})
        self.sizes = {name: plan.dims[name].size or 1 for name in (*outer, columns.index, columns.depth)}
        self.outer, self.block = outer, plan.depth_block(stage)
        self.panel_words = panel_size(self.block, self.tile.width, self.tile.lanes, self.tile.arithmetic)
        self.panels = math.ceil(self.sizes[columns.index] / self.tile.width)
        self.blocks = math.ceil(self.sizes[columns.depth] / self.block)
        matrices = self.copies * math.prod(self.sizes[name] for name in outer)
        self.words = matrices * self.blocks * self.panels * self.panel_words

    def panel(self, scope: Scope, packed: Pointer, first_column: Int, first_step: Int) -> Panel:
        place: Int = scope.segment.index if self.copies > 1 else 0
        for name in self.outer:
            place = place * self.sizes[name] + scope.indices[name]
        place = (place * self.blocks + first_step // self.block) * self.panels + first_column // self.tile.width
        start = self.offset + panel_header(self.tile.width, self.tile.arithmetic)
        return Panel(scope.code.pin(packed + (place * self.panel_words + start)), self.tile.width)

    def emit(self, scope: Scope, packed: Pointer) -> None:
        code, columns = scope.code, self.stage.columns
        first, last = scope.span(columns.index)
        depth = self.sizes[columns.depth]
        with (
            scope.loops(self.outer) as inner,
            code.loop(first, last, self.tile.width) as column,
            code.loop(0, depth, self.block) as step,
        ):
            spans = (column, least(column + self.tile.width, last)), (step, least(step + self.block, depth))
            packer = Packer(inner, columns, self.tile.arithmetic, *spans)
            packer.to_panels(self.panel(inner, packed, column, step), self.panel_words)
