"""Reductions in plain loops: with the lanes on the result, along the reduction, or over several narrow rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tuner.backends.codegen.tir import Int, Span, Value, select, value_of
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.llvm import Variable, least
from tuner.backends.cpu.lookahead import look_ahead
from tuner.backends.cpu.nodes import NarrowRows, VectorReduction, Vectors
from tuner.backends.cpu.page_runs import steps_by_page
from tuner.backends.cpu.scope import PageRun, Scope
from tuner.backends.cpu.steps import steps_of
from tuner.backends.cpu.turns import each_turn
from tuner.lowering.algebra import reads
from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import is_all_or_nothing, scales_its_terms
from tuner.ops.ir import Expr, Reduce, free_indices

BLOCK = 1024
"""A long sum is made of sums this long, which keeps its rounding error small."""
SUMS = ("sum", "int_sum")
Merge = Callable[[Value, Value], Value]
MERGES: dict[str, tuple[float, Merge]] = {
    "sum": (0.0, Value.__add__),
    "mean": (0.0, Value.__add__),
    "max": (-math.inf, vector_math.larger),
    "min": (math.inf, vector_math.smaller),
    "int_sum": (0, Value.__add__),
    "int_max": (-(2**63), llvm.greatest),
    "int_min": (2**63 - 1, llvm.least),
}


def merge_of(symbols: Symbols, reduction: Reduce) -> tuple[float, Merge]:
    """With the value that changes nothing."""
    if reduction.index in symbols.shifts:
        return -math.inf, lambda old, new: select(new > old, new, old)
    return MERGES[reduction.op]


class Total:
    """A running reduction, and under a condition whether (for a mean, how often) each lane has had a term."""

    def __init__(self, scope: Scope, reduction: Reduce, lanes: int, weight: Value | float) -> None:
        self.code, self.reduction, self.weight = scope.code, reduction, weight
        self.neutral, self.merge = merge_of(scope.segment.symbols, reduction)
        self.value, self.part = (self.code.variable(self.neutral, lanes) for _ in range(2))
        counted = reduction.condition is not None and reduction.op not in SUMS
        self.terms: Variable | None = self.code.variable(value_of(0, "int32"), lanes) if counted else None

    def term(self, scope: Scope, test: Value | None) -> Value:
        compute = scope.integer if isinstance(self.neutral, int) else scope.number
        term = compute(self.reduction.term).spread(scope.lanes) * self.weight
        return self.code.let(term if test is None else select(test, term, self.neutral))

    def add(self, scope: Scope, test: Value | None = None) -> None:
        term = self.term(scope, test)
        self.part.set(self.merge(self.part.get(), term))
        if self.terms:
            self.terms.set(self.terms.get() + (1 if test is None else test.cast("int32")))

    def end_block(self) -> None:
        self.value.set(self.merge(self.value.get(), self.part.get()))
        self.part.set(self.neutral)


def weight_of(scope: Scope, reduction: Reduce) -> Value | float:
    """What each term is multiplied by: for a mean, a power of two a little below 1 / count."""
    if not scales_its_terms(reduction):
        return 1.0
    exponent = value_of(scope.extent(reduction.index) + 1).cast("float32").bits_as("int32") & 0x7F800000
    return scope.code.let((0x7E800000 - exponent).bits_as("float32"))


def finished(op: str, value: Value, count: Int, weight: Value | float) -> Value:
    """From the total of this many terms."""
    if op in SUMS:
        return value
    terms = value_of(count).cast("float32")
    return select(terms > 0.0, value / (terms * weight) if op == "mean" else value, 0.0)


def _real_lanes(scope: Scope) -> Value | None:
    return None if scope.count is None else llvm.first_lanes(scope.count, scope.lanes)


def reduce(scopes: list[Scope], node: VectorReduction) -> list[Value]:
    """A result for each scope."""
    reducer = _Reducer(scopes, node)
    with scopes[0].code.when(reducer.needed):
        reducer.run()
    return reducer.results()


class _Reducer:
    def __init__(self, scopes: list[Scope], node: VectorReduction) -> None:
        self.scopes, self.node, self.code = scopes, node, scopes[0].code
        scope, reduction = scopes[0], node.reduction
        self.needed = None
        if is_all_or_nothing(reduction) and scope.vector not in free_indices(reduction.condition or reduction.term):
            self.needed, reduction = scope.first_lane().holds(reduction.condition), replace(reduction, condition=None)
        self.reduction, self.weight = reduction, weight_of(scope, reduction)
        if node.along:
            # Each lane of a result is a reduction of its own. One past the end repeats the last.
            self.parts = [each.lane(self._clamped(each, lane)) for each in scopes for lane in range(each.lanes)]
            widths = [[*node.along.parts, node.along.masked or node.along.register]] * len(self.parts)
        else:
            self.parts, widths = scopes, [[each.lanes] for each in scopes]
        self.totals = [{n: Total(scope, reduction, n, self.weight) for n in dict.fromkeys(each)} for each in widths]

    def _clamped(self, scope: Scope, lane: int) -> Int:
        return lane if scope.count is None or not lane else self.code.let(least(scope.count - 1, lane))

    def run(self) -> None:
        scope, last, along = self.scopes[0], self.scopes[-1], self.node.along
        index, condition = self.reduction.index, self.reduction.condition
        rows: Span = (0, 1)
        if scope.vector:
            end = last.indices[scope.vector] + (last.lanes if last.count is None else last.count)
            rows = scope.indices[scope.vector], end
        invariants = [{} if along else self._gathered_once(each) for each in self.parts]
        needed = steps_of(scope, condition, index, scope.span(index), scope.vector, rows)
        with self._blocks(needed.start, needed.stop) as block:
            steps = steps_of(scope, condition, index, block, scope.vector, rows)
            if along:
                each_turn(self.parts, along, (steps.start, steps.stop), self._add_vectors, banded=condition is not None)
                return
            core = steps.core_start, steps.core_stop
            with steps_by_page(scope, self.reduction.term, index, core, self.node.lookahead) as (step, run):
                self._add_step(step, invariants, None, run)
            if condition:
                with steps.edges(self.code) as step:
                    self._add_step(step, invariants, condition)

    @contextmanager
    def _blocks(self, start: Int, stop: Int) -> Iterator[Span]:
        dim = self.scopes[0].segment.symbols.dims[self.reduction.index]
        block = BLOCK * (self.node.along.lanes if self.node.along else 1)
        if (dim.size or (dim.within and dim.block) or math.inf) <= block:
            yield start, stop
            for total in (total for totals in self.totals for total in totals.values()):
                total.value = total.part
            return
        with self.code.loop(start, stop, block) as first:
            yield first, self.code.let(least(first + block, stop))
            for total in (total for totals in self.totals for total in totals.values()):
                total.end_block()

    def _gathered_once(self, scope: Scope) -> dict[Expr, Value]:
        """The scattered reads that no step changes. LLVM cannot move them out, since they go through memory."""
        nest, term = scope.segment.plan.nest, self.reduction.term
        own = [read for read in reads(term) if free_indices(read) <= scope.indices.keys() - {self.reduction.index}]
        scattered = [read for read in own if scope.vector and nest.step(read, scope.vector) == "scattered"]
        return {read: scope.number(read) for read in scattered if not scope.is_integer(read)}

    def _add_step(
        self, step: Value, invariants: Sequence[dict[Expr, Value]], condition: Expr | None, run: PageRun | None = None
    ) -> None:
        index, fetched = self.reduction.index, set[Int]()
        for scope, totals, known in zip(self.parts, self.totals, invariants, strict=True):
            inner = replace(scope.at({index: step}), known=dict(known), run=run)
            if scope.vector and not condition and scope.indices[scope.vector] not in fetched:
                fetched.add(scope.indices[scope.vector])  # Rows that are jammed read the same memory.
                look_ahead(inner, self.reduction.term, index, self.node.lookahead, level=2 if self.node.resumes else 1)
            totals[scope.lanes].add(inner, inner.holds(condition))

    def _add_vectors(self, vectors: list[Scope]) -> None:
        each, first = len(vectors) // len(self.parts), self.scopes[0]
        for number, inner in enumerate(vectors):
            if first.vector and number < first.lanes * each:
                look_ahead(inner, self.reduction.term, first.vector, self.node.lookahead, level=2)
            tests = [test for test in (_real_lanes(inner), inner.holds(self.reduction.condition)) if test is not None]
            self.totals[number // each][inner.lanes].add(inner, tests[0] & tests[-1] if tests else None)

    def results(self) -> list[Value]:
        scope, along = self.scopes[0], self.node.along
        if not (along and scope.vector):
            return [self._result(list(totals.values()), along) for totals in self.totals]
        sums = [total.value.get() for totals in self.totals for total in totals.values()]
        return [vector_math.sum_each(self.code, sums[at : at + scope.lanes]) for at in range(0, len(sums), scope.lanes)]

    def _result(self, totals: list[Total], along: Vectors | None) -> Value:
        code, op = self.code, self.reduction.op

        def merged(variables: list[Variable], merge: Merge) -> Value:
            values = [vector_math.fold_lanes(code, v.get(), merge) if along else v.get() for v in variables]
            return functools.reduce(lambda a, b: code.let(merge(a, b)), values)

        counters = [total.terms for total in totals if total.terms]
        count = merged(counters, Value.__add__) if counters else self.scopes[0].extent(self.reduction.index)
        return finished(op, merged([total.value for total in totals], totals[0].merge), count, self.weight)


def reduce_narrow_rows(scope: Scope, node: NarrowRows, reduction: Reduce) -> Scope:
    """The scope of the result, with its total. The first vector is taken with no test, and is usually all there is."""
    code, extent, weight = scope.code, scope.extent(node.index), weight_of(scope, reduction)
    width = scope.segment.symbols.dims[node.minor].size or 1 if node.minor else 1
    total, rows = Total(scope, reduction, node.lanes, weight), node.lanes // width

    inner = scope.across_rows(node.index, 0, extent, node.minor, node.lanes)
    inner.prefetch_streams(node.index, reduction.term)
    total.value.set(total.term(inner, _real_lanes(inner)))
    with code.loop(rows, extent, rows * BLOCK) as start:
        with code.loop(start, least(start + rows * BLOCK, extent), rows) as first:
            inner = scope.across_rows(node.index, first, extent, node.minor, node.lanes)
            inner.prefetch_streams(node.index, reduction.term)
            total.add(inner, _real_lanes(inner))
        total.end_block()
    value = vector_math.fold_rows(code, total.value.get(), width, total.neutral, total.merge)
    result = scope.across(node.minor, 0, value.lanes, width) if node.minor else scope
    return result.with_total(finished(reduction.op, value, extent, weight))
