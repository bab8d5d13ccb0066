"""Stages with no matrix product in them: vector loops, around at most one reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from tuner.backends.codegen import tir
from tuner.backends.codegen.tir import Int, Span, Value, select, value_of
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.llvm import Variable, least
from tuner.backends.cpu.nodes import VectorLoop, VectorReduction, Vectors
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.steps import steps_of
from tuner.lowering.algebra import reads
from tuner.lowering.stages import scales_its_terms
from tuner.lowering.tiles import Loop, Node, Store
from tuner.ops.ir import Index, Read, Reduce

_BLOCK = 1024
"""A long sum is made of sums this long, which keeps its rounding error small."""
_MERGE: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "mean": (0.0, Value.__add__),
    "max": (-math.inf, vector_math.larger),
    "min": (math.inf, vector_math.smaller),
}


def emit_loops(scopes: list[Scope], nodes: Iterable[Node]) -> None:
    """Follow the tile IR. Inside a vector loop there is a scope for each of a turn's neighbouring vectors."""
    scope = scopes[0]
    for node in nodes:
        match node:
            case Loop():
                with scope.loops([node.index]) as inner:
                    emit_loops([inner], node.body)
            case VectorLoop(vectors=vectors):
                _turns(scope, vectors, scope.span(vectors.index), functools.partial(emit_loops, nodes=node.body))
            case VectorReduction():
                scopes = [inner.with_total(total) for inner, total in zip(scopes, _reduce(scopes, node), strict=True)]
            case Store():
                for inner in scopes:
                    inner.write(node.target, inner.number(node.value))


def _turns(
    scope: Scope, vectors: Vectors, span: Span, body: Callable[[list[Scope]], None], *, banded: bool = False
) -> None:
    """`banded` says that the span is not a piece of the index, but a part that a condition chose."""
    code, (start, stop), index, parts = scope.code, span, vectors.index, vectors.parts
    if vectors.tail != "pad":
        rest = code.let(stop if vectors.tail == "none" else stop - (stop - start) % vectors.lanes)
        with code.loop(start, rest, vectors.lanes) as first:
            body([scope.across(index, first + sum(parts[:n]), lanes) for n, lanes in enumerate(parts)])
        start = rest
    if vectors.tail != "none":
        with code.loop(start, stop, vectors.masked) as first:
            count = stop - first if banded else scope.remaining(index, vectors.masked, stop - first)
            body([scope.across(index, first, vectors.masked, count)])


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


def _reduce(scopes: list[Scope], node: VectorReduction) -> list[Value]:
    """A result for each of some neighbouring vectors, or with `along` one that is reduced across the lanes."""
    scope, last, reduction, along = scopes[0], scopes[-1], node.reduction, node.along
    code, index, condition = scope.code, reduction.index, reduction.condition
    extent = scope.segment.extent(index)
    widths = [*along.parts, along.register] if along else [each.lanes for each in scopes]
    weight = code.let(_weight(extent)) if scales_its_terms(reduction) else 1.0
    totals = {lanes: _Total(scope, reduction, lanes, weight) for lanes in dict.fromkeys(widths)}
    rows: Span = (0, 1)
    if scope.vector:
        rows = (
            scope.indices[scope.vector],
            last.indices[scope.vector] + (last.lanes if last.count is None else last.count),
        )

    def add_vectors(vectors: list[Scope]) -> None:
        for inner in vectors:
            tests = [] if inner.count is None else [llvm.first_lanes(inner.count, inner.lanes)]
            tests += [inner.test(condition)] if condition else []
            totals[inner.lanes].add(inner, tests[0] & tests[-1] if tests else None)

    block = _BLOCK * (along.lanes if along else 1)
    needed = steps_of(scope, condition, index, (0, extent), scope.vector, rows)
    with code.loop(needed.start, needed.stop, block) as start:
        steps = steps_of(
            scope, condition, index, (start, code.let(least(start + block, needed.stop))), scope.vector, rows
        )
        if along:
            _turns(scope, along, (steps.start, steps.stop), add_vectors, banded=condition is not None)
        else:
            with code.loop(steps.core_start, steps.core_stop) as step:
                for each in scopes:
                    _look_ahead(each, reduction, step, node.lookahead)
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


def _look_ahead(scope: Scope, reduction: Reduce, step: Value, rows: int) -> None:
    """Fetch the row that a later step will read. It may be the next segment's: short segments need that most."""
    nest, index = scope.segment.plan.nest, reduction.index
    if not rows or not scope.vector:
        return
    for read in dict.fromkeys(reads(reduction.term)):
        gathers = reads(*read.subscripts)
        if nest.step(read, scope.vector) != "contiguous" or nest.step(read, index) == "still":
            continue
        if all(
            gather == Read(gather.tensor, (Index(index),))
            and not nest.symbols.unproven(gather)
            and nest.stored_dims(gather.tensor)[0].ragged
            for gather in gathers
        ):
            later = least(step + rows, scope.segment.rows_left(index) - 1)
            pointer = scope.code.pin(scope.at({index: scope.code.let(later)}).address(read))
            for line in range(0, scope.lanes, 64 // tir.BYTES[pointer.kind]):
                scope.code.prefetch(pointer + line, level=1)
