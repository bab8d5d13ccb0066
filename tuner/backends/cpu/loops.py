"""Stages with no matrix product in them: vector loops, around at most one reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tuner.backends.cpu import tir, vector_math
from tuner.backends.cpu.scope import Scope, Span
from tuner.backends.cpu.steps import steps_of
from tuner.backends.cpu.tir import Int, Value, Variable, least, select, value_of
from tuner.lowering.algebra import reads
from tuner.lowering.stages import Loops, scales_its_terms
from tuner.ops.ir import Index, Read, Reduce

_BLOCK = 1024
"""A long sum is made of sums this long, which keeps its rounding error small."""
_MERGE: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "mean": (0.0, Value.__add__),
    "max": (-math.inf, vector_math.larger),
    "min": (math.inf, vector_math.smaller),
}


def emit_loops(scope: Scope, stage: Loops) -> None:
    """
    for the target's other indices:
        for vector in the vector index:          # wide vectors, then single registers under a mask
            for step in the reduction:           # unless the vectors run along the reduction itself
                total = merge(total, term)
            store value(total)
    """
    vector = scope.plan.vector_index(stage)
    dims = list(stage.target.dims)
    if any(scope.plan.dims[name].upto == vector for name in dims):
        vector = dims[-1]

    def elements(scopes: list[Scope]) -> None:
        if stage.reduction:
            totals = _reduce(scopes, stage.reduction, along=vector == stage.reduction.index)
            scopes = [inner.with_total(total) for inner, total in zip(scopes, totals, strict=True)]
        for inner in scopes:
            inner.write(stage.target, inner.number(stage.value))

    with scope.loops([name for name in dims if name != vector]) as inner:
        if vector is None or vector not in dims:
            elements([inner])
        else:
            _vectors(inner, vector, inner.span(vector), elements, whole=True)


def _widths(scope: Scope, index: str) -> tuple[list[int], int]:
    """The vectors of one turn of the main loop, and of the tail. Neither is much wider than the index is long.

    LLVM splits a vector into registers well only if its lanes are a power of two.
    """
    size = min(scope.plan.dims[index].size or 2**20, scope.chunks.get(index, 2**20))
    narrow = max(2, min(scope.plan.isa.lanes, 1 << (size - 1).bit_length()))
    wide = max(narrow, min(scope.plan.isa.lanes * scope.plan.settings.loop_vectors, size // narrow * narrow))
    return [1 << bit for bit in reversed(range(wide.bit_length())) if wide >> bit & 1], narrow


def _vectors(scope: Scope, index: str, span: Span, body: Callable[[list[Scope]], None], *, whole: bool) -> None:
    """`whole` says that the span is a piece of the index, not a part that a condition chose."""
    code, (start, stop), (parts, narrow) = scope.code, span, _widths(scope, index)
    wide = sum(parts)
    exact = whole and scope.is_whole(index, wide)
    if exact or scope.plan.settings.loop_tail == "split":
        rest = code.let(stop if exact else stop - (stop - start) % wide)
        with code.loop(start, rest, wide) as first:
            body([scope.across(index, first + sum(parts[:n]), lanes) for n, lanes in enumerate(parts)])
        start, lanes = rest, narrow
    else:
        lanes = parts[0] if scope.plan.isa.name == "avx512" else narrow
    if not exact:
        with code.loop(start, stop, lanes) as first:
            count = scope.remaining(index, lanes, stop - first) if whole else stop - first
            body([scope.across(index, first, lanes, count)])


class _Total:
    """A running reduction, and whether (for a mean, how often) each lane has had a term."""

    def __init__(self, scope: Scope, reduction: Reduce, lanes: int, weight: Value | float) -> None:
        self.code, self.reduction, self.weight = scope.code, reduction, weight
        self.neutral, self.merge = _MERGE[reduction.op]
        self.value, self.part = (self.code.variable(self.neutral, lanes) for _ in range(2))
        counted = reduction.condition is not None and reduction.op != "sum"
        self.terms: Variable | None = self.code.variable(value_of(0, "int32"), lanes) if counted else None

    def add(self, scope: Scope, test: Value | None) -> None:
        term = scope.number(self.reduction.term).spread(scope.lanes) * self.weight
        term = self.code.let(term if test is None else select(test, term, self.neutral))
        self.part.set(self.merge(self.part.get(), term))
        if self.terms:
            self.terms.set(self.terms.get() + (1 if test is None else test.cast("int32")))

    def end_block(self) -> None:
        self.value.set(self.merge(self.value.get(), self.part.get()))
        self.part.set(self.neutral)


def _weight(count: Int) -> Value:
    """A power of two a little below 1 / count."""
    exponent = value_of(count + 1).cast("float32").bits_as("int32") & 0x7F800000
    return (0x7E800000 - exponent).bits_as("float32")


def _reduce(scopes: list[Scope], reduction: Reduce, along: bool) -> list[Value]:
    """A result for each of some neighbouring vectors, or with `along` one that is reduced across the lanes."""
    scope, last = scopes[0], scopes[-1]
    code, index, condition = scope.code, reduction.index, reduction.condition
    extent = scope.segment.extent(index)
    parts, narrow = _widths(scope, index) if along else ([each.lanes for each in scopes], scope.lanes)
    weight = code.let(_weight(extent)) if scales_its_terms(reduction) else 1.0
    totals = {lanes: _Total(scope, reduction, lanes, weight) for lanes in dict.fromkeys([*parts, narrow])}
    rows: Span = (0, 1)
    if scope.vector:
        rows = (
            scope.indices[scope.vector],
            last.indices[scope.vector] + (last.lanes if last.count is None else last.count),
        )

    def add_vectors(vectors: list[Scope]) -> None:
        for inner in vectors:
            tests = [] if inner.count is None else [tir.first_lanes(inner.count, inner.lanes)]
            tests += [inner.test(condition)] if condition else []
            totals[inner.lanes].add(inner, tests[0] & tests[-1] if tests else None)

    block = _BLOCK * (sum(parts) if along else 1)
    needed = steps_of(scope, condition, index, (0, extent), scope.vector, rows)
    with code.loop(needed.start, needed.stop, block) as start:
        steps = steps_of(
            scope, condition, index, (start, code.let(least(start + block, needed.stop))), scope.vector, rows
        )
        if along:
            _vectors(scope, index, (steps.start, steps.stop), add_vectors, whole=condition is None)
        else:
            with code.loop(steps.core_start, steps.core_stop) as step:
                for each in scopes:
                    _look_ahead(each, reduction, step)
                    totals[each.lanes].add(each.at({index: step}), None)
            if condition:
                with steps.edges(code) as step:
                    for inner in (each.at({index: step}) for each in scopes):
                        totals[inner.lanes].add(inner, inner.test(condition))
        for total in totals.values():
            total.end_block()

    def merged(variables: list[Variable], merge: Callable[[Value, Value], Value]) -> Value:
        values = [vector_math.fold_lanes(code, v.get(), merge) if along else v.get() for v in variables]
        return functools.reduce(lambda a, b: code.let(merge(a, b)), values)

    def result(of: list[_Total]) -> Value:
        value = merged([total.value for total in of], _MERGE[reduction.op][1])
        if reduction.op == "sum":
            return value
        counters = [total.terms for total in of if total.terms]
        terms = code.let((merged(counters, Value.__add__) if counters else value_of(extent)).cast("float32"))
        return select(terms > 0.0, value / (terms * weight) if reduction.op == "mean" else value, 0.0)

    return [result(list(totals.values()))] if along else [result([totals[each.lanes]]) for each in scopes]


def _look_ahead(scope: Scope, reduction: Reduce, step: Value) -> None:
    """Fetch the row that a later step will read. It may be the next segment's: short segments need that most."""
    plan, index = scope.plan, reduction.index
    if not plan.settings.lookahead or not scope.vector or not plan.dims[index].ragged:
        return
    for read in dict.fromkeys(reads(reduction.term)):
        gathers = reads(*read.subscripts)
        if plan.nest.step(read, scope.vector) != "contiguous" or plan.nest.step(read, index) == "still":
            continue
        if all(
            gather == Read(gather.tensor, (Index(index),))
            and not plan.symbols.unproven(gather)
            and plan.nest.stored_dims(gather.tensor)[0].ragged
            for gather in gathers
        ):
            later = least(step + plan.settings.lookahead, scope.segment.rows_left(index) - 1)
            pointer = scope.code.pin(scope.at({index: scope.code.let(later)}).address(read))
            for line in range(0, scope.lanes, 64 // tir.BYTES[pointer.kind]):
                scope.code.prefetch(pointer + line, level=1)
