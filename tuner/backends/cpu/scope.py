"""Pointwise terms as code: for one element, or for a vector of them along one index."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from tuner.backends.codegen import tir
from tuner.backends.codegen.storage import TensorView
from tuner.backends.codegen.terms import Terms
from tuner.backends.codegen.tir import Int, Span, Value, compare, select, value_of
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.lanes import short_stride, stride_of
from tuner.backends.cpu.llvm import Code, Pointer, greatest, least
from tuner.backends.cpu.memory import Segment
from tuner.lowering.algebra import coefficient, make, reads
from tuner.lowering.definitions import Symbols, read_of
from tuner.lowering.stages import TOTAL, UNLESS
from tuner.ops.ir import Apply, Expr, Number, Read, Reduce, Tensor, free_indices, is_wide, walk


def _may_wrap(expr: Expr, symbols: Symbols) -> bool:
    """Whether it is made with an integer that could be anything."""
    tensors = (symbols.tensors.get(read.tensor) for read in reads(expr))
    return _rounds(expr) or any(t and t.is_integer and (t.pages or not t.index_into) for t in tensors)


def _rounds(expr: Expr) -> bool:
    return any(isinstance(node, Apply) and node.op == "int" for node in walk(expr))


def _gelu_argument(expr: Expr) -> Expr | None:
    """Of `gelu(y)`, or of `0.5 * y * (1 + erf(y * sqrt(0.5)))`, as the built-in operators and graphs spell it."""
    match expr:
        case Apply("gelu", (y,)):
            return y
        case Apply("*", (Apply("*", (Number(0.5), y)), Apply("+", (Number(1), Apply("erf", (scaled,)))))):
            return y if scaled == Apply("*", (y, Number(math.sqrt(0.5)))) else None
    return None


@dataclass(frozen=True)
class PageRun:
    """Steps of a loop in which a read of a table gives one page, and so does that of the rows to fetch ahead."""

    table: Read
    page: Value
    rows_ahead: Int
    page_ahead: Value


@dataclass(frozen=True)
class Scope(Terms[Value]):
    """A term that is the same in every lane is a scalar."""

    code: Code
    segment: Segment
    storage: Mapping[str, TensorView[Pointer]]
    staging: Pointer
    pieces: Mapping[str, Span]
    """The part of each split index that is being computed."""
    chunks: Mapping[str, int]
    indices: Mapping[str, Int]
    vector: str | None = None
    """The index that runs across the lanes. `indices` has its value in the first."""
    lanes: int = 1
    count: Int | None = None
    """How many lanes are real, if it may not be all."""
    known: dict[Expr, Value] = field(default_factory=dict)
    wraps: tuple[str, Int] | None = None
    """The lanes hold whole rows of `vector`, one after another: the index of those rows, and how many are real."""
    run: PageRun | None = None
    total_is_rough: bool = False
    """It is a product in int8, so its activation needs only a few digits."""

    def at(self, indices: Mapping[str, Int]) -> Self:
        return replace(self, indices={**self.indices, **indices}, known={})

    def across(self, index: str, start: Int, lanes: int, count: Int | None = None) -> Scope:
        count = None if count is None else self.code.let(least(count, lanes))
        count = None if isinstance(count, int) and count == lanes else count
        return replace(self.at({index: self.code.let(start)}), vector=index, lanes=lanes, count=count)

    def across_rows(self, index: str, start: Int, stop: Int, minor: str | None, lanes: int) -> Scope:
        """As many rows as fit the lanes, each with all of its `minor` index."""
        if minor is None:
            return self.across(index, start, lanes, stop - start)
        width = self.segment.symbols.dims[minor].size or 1
        rows = self.code.let(least(stop - start, lanes // width))
        inner = self.at({index: start}).across(minor, 0, lanes)
        return replace(inner, count=self.code.let(rows * width), wraps=(index, rows))

    def with_total(self, total: Value, name: Read = TOTAL) -> Scope:
        return replace(self, known={name: self.code.let(total)})

    def extent(self, index: str) -> Int:
        """Within a block, it is the current block's."""
        dim = self.segment.symbols.dims[index]
        if not (dim.within and dim.block and dim.offsets):
            return self.segment.extent(index)
        return self.code.let(least(self.segment.length(dim.offsets) - self.indices[dim.within] * dim.block, dim.block))

    def span(self, index: str) -> Span:
        upto = self.segment.symbols.dims[index].upto
        return self.pieces.get(index) or (0, self.indices[upto] + 1 if upto else self.extent(index))

    def is_whole(self, index: str, lanes: int) -> bool:
        """Whether every piece of the index is a whole number of vectors."""
        return (self.segment.symbols.dims[index].size or 1) % lanes == 0 and self.chunks.get(index, lanes) % lanes == 0

    def remaining(self, index: str, lanes: int, count: Int) -> Int | None:
        return None if self.is_whole(index, lanes) else count

    @contextmanager
    def loops(self, indices: list[str]) -> Iterator[Scope]:
        scope = self
        with ExitStack() as stack:
            for index in indices:
                scope = scope.at({index: stack.enter_context(self.code.loop(*scope.span(index)))})
            yield scope

    def _index(self, name: str) -> Value:
        first = super()._index(name)
        return first + llvm.ramp(self.lanes, "int64") if name == self.vector else first

    def _apply(self, expr: Apply) -> Value:
        if self.total_is_rough and (argument := _gelu_argument(expr)) and TOTAL in reads(argument):
            return vector_math.rough_gelu(self.code, self.number(argument))
        return self._unless(*expr.args) if expr.op == UNLESS else super()._apply(expr)

    def _unless(self, test: Expr, value: Expr, reduction: Expr) -> Value:
        """Each lane that fails the test gets the sum, which runs with its own index in the lanes."""
        assert isinstance(reduction, Reduce)
        code, lanes = self.code, self.segment.plan.isa.lanes
        result, failed = code.variable(self.number(value), self.lanes), ~self.test(test).spread(self.lanes)
        failed = failed if self.count is None else failed & llvm.first_lanes(self.count, self.lanes)
        with code.when(llvm.any_lane(failed)), code.loop(0, self.lanes) as lane:
            here = compare("==", llvm.ramp(self.lanes), lane.cast("int32")) if self.lanes > 1 else lane < 1
            with code.when(llvm.any_lane(failed & here)):
                scope, total = self.lane(lane), code.variable(0.0, lanes)
                with code.loop(0, size := self.extent(reduction.index), lanes) as step:
                    term = scope.across(reduction.index, step, lanes, size - step).number(reduction.term)
                    total.set(total.get() + select(llvm.first_lanes(size - step, lanes), term, 0.0))
                result.set(select(here, vector_math.fold_lanes(code, total.get(), Value.__add__), result.get()))
        return result.get()

    def _integer_as_float(self, expr: Expr) -> Value:
        """Vectors of 64-bit integers are slow, so what differs from lane to lane is computed in floats if it can be."""
        if isinstance(expr, Read):
            stored = self.read(expr)
            return (stored if stored.kind == "int64" else stored.cast("int32")).cast("float32")
        if is_wide(expr, self.segment.symbols.tensors) and not (isinstance(expr, Apply) and expr.op == "where"):
            return super()._integer_as_float(expr)
        slope = self._slope(expr)
        if slope:
            first = self.first_lane().integer(expr).cast("float32")
            return first + llvm.ramp(self.lanes).cast("float32") * float(slope)
        if slope is None and isinstance(expr, Apply) and expr.op not in ("//", "%"):
            return self._apply(expr)
        return super()._integer_as_float(expr)

    def _compare_integers(self, expr: Apply) -> Value:
        gap = make("-", *expr.args)
        slope = None if is_wide(gap, self.segment.symbols.tensors) else self._slope(gap)
        if slope and abs(slope) < 2**16:  # lanes of 32 bits are enough, and line up with the floats
            first = greatest(least(self.first_lane().integer(gap), 2**30), -(2**30)).cast("int32")
            return compare(expr.op, llvm.ramp(self.lanes) * slope, self.code.let(0 - first))
        return super()._compare_integers(expr)

    def _combined(self, expr: Apply, x: Value, y: Value) -> Value:
        if _may_wrap(expr, self.segment.symbols):
            return self.code.wrapping(expr.op, x, y)
        return super()._combined(expr, x, y)

    def _slope(self, expr: Expr) -> int | None:
        return coefficient(expr, self.vector) if self.vector else 0

    def first_lane(self) -> Self:
        return replace(self, vector=None, lanes=1, count=None, known={}, wraps=None)

    def address(self, read: Read) -> Pointer:
        """Of the first lane's element, unchecked."""
        first = self.first_lane()
        return self.storage[read.tensor].at([first.integer(subscript) for subscript in read.subscripts])

    def stride(self, read: Read, index: str) -> Int:
        """Elements between neighbours along an index on which the subscripts depend linearly."""
        slopes = (coefficient(subscript, index) or 0 for subscript in read.subscripts)
        return sum(slope * step for slope, step in zip(slopes, self.storage[read.tensor].strides, strict=True) if slope)

    def read(self, read: Read) -> Value:
        if self.run and read == self.run.table:
            return self.run.page
        return vector_math.widen(self._read_wrapped(read, *self.wraps) if self.wraps else self._read(read))

    def _read_wrapped(self, read: Read, index: str, rows: Int) -> Value:
        """A read that lacks one of the two indices in the lanes is repeated along it."""
        assert self.vector
        used, width = free_indices(read), self.segment.symbols.dims[self.vector].size or 1
        if (index in used) == (self.vector in used):
            return self._read(read)
        if index in used:
            along, count, order = index, rows, [lane // width for lane in range(self.lanes)]
        else:
            along, count, order = self.vector, width, [lane % width for lane in range(self.lanes)]
        lanes = max(2, 1 << max(order).bit_length())
        values = self.first_lane().across(along, self.indices[along], lanes, count)._read(read)
        return self.code.let(values.pick(order))

    def _read_strided(self, read: Read, stride: int) -> Value:
        """Elements that lie a few apart are loaded with those between them, a register of results at a time."""
        code, pointer = self.code, self.code.pin(self.address(read))
        lanes, count = min(self.lanes, self.segment.plan.isa.lanes), self.lanes if self.count is None else self.count
        wide, parts = 1 << (lanes * stride - 1).bit_length(), []
        for first in range(0, self.lanes, lanes):
            mask = llvm.first_lanes((least(count - first, lanes) - 1) * stride + 1, wide)
            parts.append(
                code.let(code.load(pointer + first * stride, wide, mask).pick(range(0, lanes * stride, stride)))
            )
        return vector_math.joined(code, parts)

    def _read(self, read: Read) -> Value:
        code, kind = self.code, self.storage[read.tensor].base.kind
        step = self.segment.plan.nest.step(read, self.vector) if self.vector else "still"
        plan = self.segment.plan
        if step == "scattered" and self.vector and (stride := short_stride(plan.nest, plan.isa, read, self.vector)):
            return self._read_strided(read, stride)
        if step == "scattered" and _rounds(read):
            return self._gather(read)
        if step == "scattered":
            staging = self.staging.as_kind(kind)
            with code.loop(0, self.count if self.count is not None else self.lanes) as lane:
                code.store(staging + lane, self.lane(lane)._read(read))
            return code.load(
                staging, self.lanes, None if self.count is None else llvm.first_lanes(self.count, self.lanes)
            )
        inside, pointer = self.holds(self.segment.symbols.bounds(read)), self.address(read)
        if step == "still":
            if inside is None:
                return code.load(pointer)
            result = code.variable(value_of(0, kind))
            with code.when(inside):
                result.set(code.load(pointer))
            return result.get()
        if inside is not None:
            real = inside if self.count is None else inside & llvm.first_lanes(self.count, self.lanes)
            return code.load(pointer, self.lanes, real.spread(self.lanes))
        return self.load(pointer)

    def _gather(self, read: Read) -> Value:
        """Subscripts that take work are computed in vectors. A lane that is outside reads a 0 of its own."""
        code, view = self.code, self.storage[read.tensor]
        places = [self.integer(subscript).spread(self.lanes) for subscript in read.subscripts]
        real = llvm.first_lanes(self.lanes if self.count is None else self.count, self.lanes)
        bounds = self.holds(self.segment.symbols.bounds(read))
        inside = real if bounds is None else real & bounds
        offset = sum(select(inside, place, 0) * stride for place, stride in zip(places, view.strides, strict=True))
        addresses, zero = self.staging.as_kind("int64"), self.staging.as_kind("int64") + self.lanes
        code.store(
            addresses,
            select(inside, value_of(offset) * tir.BYTES[view.base.kind] + view.base.address(), zero.address()),
        )
        code.store(zero, 0)
        values = self.staging.as_kind(view.base.kind)  # Each overwrites only addresses that have been used.
        with code.loop(0, self.lanes) as lane:
            code.store(values + lane, code.load(Pointer.at(code.load(addresses + lane), view.base.kind)))
        return code.load(values, self.lanes)

    def load(self, pointer: Pointer) -> Value:
        """The real lanes."""
        result = self.code.variable(value_of(0, pointer.kind, self.lanes))
        self._masked(self.count, self.lanes, lambda mask: result.set(self.code.load(pointer, self.lanes, mask)))
        return result.get()

    def store(self, pointer: Pointer, value: Value, count: Int | None) -> None:
        """Its first `count` lanes, or all."""
        code, register = self.code, self.code.isa.lanes
        count = None if count is None else code.let(least(count, value.lanes))
        if isinstance(count, Value) and value.lanes > register and code.isa.name == "avx2":
            # Its masked stores are slow, on AMD's cores most of all, so only the last register gets one.
            for first in range(0, value.lanes, register):
                with code.when(count > first):
                    self.store(pointer + first, code.let(value.pick(range(first, first + register))), count - first)
        else:
            self._masked(count, value.lanes, lambda mask: code.store(pointer, value, mask))

    def lane(self, lane: Int) -> Scope:
        return self.first_lane().at({self.vector: self.indices[self.vector] + lane}) if self.vector else self

    def _masked(self, count: Int | None, lanes: int, access: Callable[[Value | None], None]) -> None:
        """Only AVX-512 masks for free. Elsewhere a full vector takes a path of its own."""
        if count is None or isinstance(count, int) or self.segment.plan.isa.name == "avx512":
            access(None if count is None else llvm.first_lanes(count, lanes))
            return
        with self.code.when(count >= lanes):
            access(None)
        with self.code.otherwise():
            access(llvm.first_lanes(count, lanes))

    def write(self, target: Tensor, value: Value) -> None:
        code, element = self.code, read_of(target)
        kind = self.storage[target.name].base.kind
        stored = code.let(vector_math.narrow(code, value, kind).spread(self.lanes))
        if self.vector and self.segment.plan.nest.step(element, self.vector) == "scattered":
            staging = self.staging.as_kind(kind)
            code.store(staging, stored)
            with code.loop(0, self.count if self.count is not None else self.lanes) as lane:
                code.store(self.lane(lane).address(element), code.load(staging + lane))
        else:
            self.store(self.address(element), stored, self.count)

    def prefetch_streams(self, index: str, *terms: Expr) -> None:
        """In a loop along the index, ask for the arguments' later rows, where these vectors are the whole of a row."""
        nest = self.segment.plan.nest
        for read in dict.fromkeys(reads(*terms)):
            if 0 < (stride_of(nest, read, index) or 0) <= self.lanes:
                self.code.prefetch_stream(self.address(read), self.lanes)

    def prefetch(self, term: Expr, index: str, span: Span) -> None:
        """Ask for the memory that the term reads along an index. The other indices may be past their ends."""
        for read in dict.fromkeys(reads(term)):
            direct = not reads(*read.subscripts)
            if direct and index in free_indices(read) and self.segment.plan.nest.step(read, index) == "contiguous":
                pointer = self.code.pin(self.at({index: span[0]}).address(read))
                with self.code.loop(0, span[1] - span[0], 64 // tir.BYTES[pointer.kind]) as line:
                    self.code.prefetch(pointer + line)
