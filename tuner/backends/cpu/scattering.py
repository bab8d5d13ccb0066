"""Scatters. Threads share a batch-wide target by its rows, and each goes through all the terms for its own.

So every element takes its terms in the same order on any number of threads, and no thread needs a copy of the target.
"""

from __future__ import annotations

from dataclasses import dataclass

from tuner.backends.codegen.tir import BYTES, Int, Span, Value, select, value_of
from tuner.backends.cpu import vector_math
from tuner.backends.cpu.llvm import Pointer, least
from tuner.backends.cpu.lookahead import later_scope
from tuner.backends.cpu.nodes import ScatterLoop
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.turns import each_turn
from tuner.lowering.algebra import reads
from tuner.ops.ir import Read, free_indices

_RUN_BITS = 2
"""Four rows in a row have one owner, which keeps two threads off one pair of cache lines."""
_GOLDEN = 40503
"""Of 2**16. Multiples of it spread evenly, whichever rows are the popular ones."""
_MOST_FETCHED = 1024
"""Bytes of a row. A CPU follows a longer one by itself."""


@dataclass(frozen=True)
class Ownership:
    """A task has the rows that fall to some of a number of parts."""

    own: Span
    parts: Int

    def has(self, row: Value) -> Value:
        part = ((row >> _RUN_BITS & 0xFFFF) * _GOLDEN & 0xFFFF) * self.parts >> 16
        return (part >= self.own[0]) & (part < self.own[1])


def emit_zeros(scope: Scope, node: ScatterLoop, ownership: Ownership | None) -> None:
    """Before the first term is added."""
    code, target, lanes = scope.code, node.stage.target, scope.segment.plan.isa.lanes
    view = scope.storage[target.name]
    rows, stride = (scope.segment.extent(target.dims[0]), view.strides[0]) if target.dims else (1, 1)

    def clear(start: Int, stop: Int) -> None:
        with code.loop(start * stride, stop * stride, lanes) as at:
            scope.store(view.base + at, value_of(0, view.base.kind, lanes), stop * stride - at)

    if ownership is None:
        clear(0, rows)
        return
    with code.loop(0, rows, 1 << _RUN_BITS) as first, code.when(ownership.has(first)):
        clear(first, code.let(least(first + (1 << _RUN_BITS), rows)))


def emit_scatter(scope: Scope, node: ScatterLoop, ownership: Ownership | None) -> None:
    """
    for the scatter's indices, but for the one in the lanes:
        if the place is inside the target, and its row is this task's:
            for vector in the row: target[place] += term
    """
    code, stage = scope.code, node.stage
    element, symbols = stage.element, scope.segment.symbols
    with scope.loops([name for name in stage.indices if not node.vectors or name != node.vectors.index]) as outer:
        if node.lookahead:
            _fetch_later_rows(outer, node, ownership)
        owned = ownership.has(outer.integer(element.subscripts[0])) if ownership else None
        with code.when(outer.holds(symbols.bounds(element))), code.when(owned):
            if node.vectors:
                each_turn([outer], node.vectors, outer.span(node.vectors.index), lambda turn: _put(turn, node))
            else:
                _put([outer], node)


def _put(scopes: list[Scope], node: ScatterLoop) -> None:
    code, stage = scopes[0].code, node.stage
    terms = [code.let(scope.stored(stage.target, stage.value).spread(scope.lanes)) for scope in scopes]
    for scope, term in zip(scopes, terms, strict=True):
        pointer = code.pin(scope.address(stage.element))
        total = scope.load(pointer) + term if stage.scatter.adds else term
        scope.store(pointer, code.let(vector_math.narrow(code, total, pointer.kind)), scope.count)


def _fetch_later_rows(scope: Scope, node: ScatterLoop, ownership: Ownership | None) -> None:
    """Those of the target, and those that the term reads. With no branch: another task's row is not fetched."""
    code, stage, nest = scope.code, node.stage, scope.segment.plan.nest
    index, minor = stage.indices[0], node.vectors.index if node.vectors else None
    rows: list[Read] = [stage.element, *(read for read in reads(stage.value) if minor in free_indices(read))]
    rows = [read for read in dict.fromkeys(rows) if index in free_indices(read)]
    later = later_scope(scope, [gather for read in rows for gather in reads(*read.subscripts)], index, node.lookahead)
    if later is None:
        return
    owned = ownership.has(later.integer(stage.element.subscripts[0])) if ownership else None
    for read in (read for read in rows if not minor or nest.step(read, minor) == "contiguous"):
        first = (later.at({minor: 0}) if minor else later).address(read)
        size = min(((minor and nest.symbols.dims[minor].size) or 1) * BYTES[first.kind], _MOST_FETCHED)
        address = first.address() if owned is None else select(owned, first.address(), scope.staging.address())
        pointer = code.pin(Pointer.at(address, "int8"))
        for line in (*range(0, size, 64), *([size - 1] if minor else [])):
            code.prefetch(pointer + line, 1)
