"""A reduction over a product's rows or columns, which takes each tile as it is finished."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tuner.backends.codegen.tir import Int, Span, Value, select, value_of
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import BlockLoad, TileDot
from tuner.backends.cpu.reductions import MERGES
from tuner.backends.cpu.scope import Scope
from tuner.lowering.stages import PRODUCT, Operand
from tuner.lowering.tiles import Store
from tuner.ops.ir import Reduce


class TileFolder:
    """Running totals in scratch: a vector for each row of the block, or a lane for each column."""

    def __init__(
        self,
        scope: Scope,
        reduction: Reduce,
        dot: TileDot,
        loads: Mapping[Operand, BlockLoad],
        scratch: ScratchAllocator,
    ) -> None:
        self.code, self.reduction, self.lanes = scope.code, reduction, dot.tile.lanes
        self.neutral, self.merge = MERGES[reduction.op]
        self.keeps_rows = reduction.index == dot.columns.index
        kept = dot.rows if self.keeps_rows else dot.columns
        self.kept, self.spacing = kept.index, self.lanes if self.keeps_rows else 1
        self.totals = self.parts = scratch.take(loads[kept].items * self.spacing)
        if reduction.op == "sum":  # Each block is summed apart, which keeps the rounding error small.
            self.parts = scratch.take(loads[kept].items * self.spacing)

    def start(self, kept: Span) -> None:
        with self.code.loop(0, (kept[1] - kept[0]) * self.spacing, self.lanes) as at:
            for pointer in (self.totals, self.parts):
                self.code.store(pointer + at, value_of(self.neutral, lanes=self.lanes))

    def add(self, scopes: Sequence[Scope], products: Sequence[Value], row: Int, column: Int) -> None:
        """Neighbouring vectors in a row of a tile. The row and the column count from the start of their blocks."""
        code, terms = self.code, []
        for scope, product in zip(scopes, products, strict=True):
            term = scope.with_total(product, PRODUCT).number(self.reduction.term)
            if scope.count is not None:
                term = select(llvm.first_lanes(scope.count, self.lanes), term, self.neutral)
            terms.append(code.let(term))
        if self.keeps_rows:
            terms = [functools.reduce(lambda a, b: code.let(self.merge(a, b)), terms)]
        first = code.pin(self.parts + (row * self.lanes if self.keeps_rows else column))
        for number, term in enumerate(terms):
            pointer = first + number * self.lanes
            # Without the fence LLVM stores only the lanes that changed, which is slow with AVX2's masks.
            code.store(pointer, llvm.intrinsic("arithmetic.fence", self.merge(code.load(pointer, self.lanes), term)))

    def end_block(self, kept: Span) -> None:
        code, lanes = self.code, self.lanes
        if self.parts is not self.totals:
            with code.loop(0, (kept[1] - kept[0]) * self.spacing, lanes) as at:
                code.store(self.totals + at, code.load(self.totals + at, lanes) + code.load(self.parts + at, lanes))
                code.store(self.parts + at, value_of(0.0, lanes=lanes))

    def store(self, scope: Scope, kept: Span, store: Store) -> None:
        code, has_terms = self.code, value_of(scope.extent(self.reduction.index)) > 0
        with code.loop(*kept, self.lanes // self.spacing) as at:
            total = code.load(self.totals + (at - kept[0]) * self.spacing, self.lanes)
            if self.keeps_rows:
                inner, total = scope.at({self.kept: at}), vector_math.fold_lanes(code, total, self.merge)
            else:
                inner = scope.across(self.kept, at, self.lanes, scope.remaining(self.kept, self.lanes, kept[1] - at))
            inner = inner.with_total(select(has_terms, total, 0.0))
            inner.write(store.target, inner.number(store.value))
