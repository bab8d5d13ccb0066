"""Pointwise terms as code: for one element, or for a vector of them along one index."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from tuner.backends.cpu import tir, vector_math
from tuner.backends.cpu.memory import Segment, Storage
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.tir import Code, Int, Pointer, Value, compare, greatest, least, select, value_of
from tuner.lowering.algebra import as_float32, coefficient, is_product, make
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import TOTAL
from tuner.ops import ir
from tuner.ops.ir import Apply, Expr, Index, Length, Number, Read, Tensor, free_indices

Span = tuple[Int, Int]
"""A start, and a stop that is not included."""
_ARITHMETIC: dict[str, Callable[..., Value]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@dataclass(frozen=True)
class Scope:
    code: Code
    plan: Plan
    segment: Segment
    storage: Mapping[str, Storage]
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

    def at(self, indices: Mapping[str, Int]) -> Scope:
        return replace(self, indices={**self.indices, **indices}, known={})

    def across(self, index: str, start: Int, lanes: int, count: Int | None = None) -> Scope:
        count = None if count is None else self.code.let(least(count, lanes))
        count = None if isinstance(count, int) and count == lanes else count
        return replace(self.at({index: self.code.let(start)}), vector=index, lanes=lanes, count=count)

    def with_total(self, total: Value) -> Scope:
        return replace(self, known={TOTAL: self.code.let(total)})

    def span(self, index: str) -> Span:
        upto = self.plan.dims[index].upto
        return self.pieces.get(index) or (0, self.indices[upto] + 1 if upto else self.segment.extent(index))

    def is_whole(self, index: str, lanes: int) -> bool:
        """Whether every piece of the index is a whole number of vectors."""
        return (self.plan.dims[index].size or 1) % lanes == 0 and self.chunks.get(index, lanes) % lanes == 0

    def remaining(self, index: str, lanes: int, count: Int) -> Int | None:
        return None if self.is_whole(index, lanes) else count

    @contextmanager
    def loops(self, indices: list[str]) -> Iterator[Scope]:
        scope = self
        with ExitStack() as stack:
            for index in indices:
                scope = scope.at({index: stack.enter_context(self.code.loop(*scope.span(index)))})
            yield scope

    def number(self, expr: Expr) -> Value:
        """The term in float32. It is a scalar if it is the same in every lane."""
        if expr not in self.known:
            self.known[expr] = self.code.let(self._number(expr))
        return self.known[expr]

    def _number(self, expr: Expr) -> Value:
        if isinstance(expr, Number):
            return value_of(as_float32(expr.value))
        if ir.is_condition(expr):
            return select(self.test(expr), 1.0, 0.0)
        if expr != TOTAL and self._is_integer(expr):
            slope = self._slope(expr)
            if slope:
                return self.first_lane().integer(expr).cast("float32") + tir.ramp(self.lanes).cast("float32") * float(
                    slope
                )
            if slope == 0 or not isinstance(expr, Apply) or expr.op in ("//", "%"):
                return self.integer(expr).cast("float32")
        if isinstance(expr, Read):
            return vector_math.widen(self._read(expr))
        assert isinstance(expr, Apply)
        if expr.op == "where":
            return select(self.test(expr.args[0]), *map(self.number, expr.args[1:]))
        return self._apply(expr, *map(self._rounded if expr.op == "-" else self.number, expr.args))

    def _rounded(self, expr: Expr) -> Value:
        value = self.number(expr)
        return tir.intrinsic("arithmetic.fence", value) if is_product(expr) else value

    def _apply(self, expr: Apply, x: Value, y: Value | None = None) -> Value:
        code = self.code
        if y is not None:
            constant = isinstance(expr.args[1], Number)
            match expr.op:
                case "/":
                    return vector_math.divide(code, x, y)
                case "maximum":
                    return select(x < y, y, x) if constant else vector_math.larger(x, y)
                case "minimum":
                    return select(x > y, y, x) if constant else vector_math.smaller(x, y)
            return _ARITHMETIC[expr.op](x, y)
        match expr.op:
            case "neg":
                return x * -1.0
            case "exp":
                return vector_math.exp(code, self.plan.isa, x)
            case "abs" | "sqrt":
                return tir.intrinsic("fabs" if expr.op == "abs" else "sqrt", x)
        return {"erf": vector_math.erf, "tanh": vector_math.tanh, "log": vector_math.log}[expr.op](code, x)

    def integer(self, expr: Expr) -> Value:
        match expr:
            case Number():
                return value_of(int(expr.value))
            case Index():
                first = value_of(self.indices[expr.name])
                return first + tir.ramp(self.lanes, "int64") if expr.name == self.vector else first
            case Length():
                upto = self.plan.dims[expr.dim].upto
                return self.integer(Index(upto)) + 1 if upto else value_of(self.segment.extent(expr.dim))
            case Read():
                return self._read(expr)
            case Apply(op="where"):
                return self.code.let(select(self.test(expr.args[0]), *map(self.integer, expr.args[1:])))
        assert isinstance(expr, Apply)
        x, y = self.integer(expr.args[0]), self.integer(expr.args[-1]) if len(expr.args) > 1 else 0
        if expr.op in ("//", "%"):
            divisor = self.code.let(value_of(greatest(y, 1)))
            rest = self.code.let(x % divisor)
            rounded = select(rest < 0, rest + divisor, rest) if expr.op == "%" else x // divisor + (rest >> 63)
            return self.code.let(select(compare(">", y, 0), rounded, 0))
        others: dict[str, Callable[[Value, Int], Int]] = {
            "neg": lambda a, _: 0 - a, "abs": lambda a, _: greatest(a, 0 - a), "minimum": least, "maximum": greatest,
        }  # fmt: skip
        return self.code.let(value_of((others | _ARITHMETIC)[expr.op](x, y)))

    def test(self, expr: Expr) -> Value:
        assert isinstance(expr, Apply)
        if expr.op in ir.LOGIC:
            first, *rest = map(self.test, expr.args)
            return ~first if not rest else first & rest[0] if expr.op == "and" else first | rest[0]
        if not all(map(self._is_integer, expr.args)):
            return compare(expr.op, *map(self.number, expr.args))
        gap = make("-", *expr.args)
        slope = self._slope(gap)
        if slope and abs(slope) < 2**16:  # lanes of 32 bits are enough, and line up with the floats
            first = value_of(greatest(least(self.first_lane().integer(gap), 2**30), -(2**30))).cast("int32")
            return compare(expr.op, tir.ramp(self.lanes) * slope, self.code.let(0 - first))
        return compare(expr.op, *map(self.integer, expr.args))

    def _is_integer(self, expr: Expr) -> bool:
        return TOTAL not in ir.walk(expr) and ir.is_integer(expr, self.plan.symbols.tensors)

    def _slope(self, expr: Expr) -> int | None:
        return coefficient(expr, self.vector) if self.vector else 0

    def first_lane(self) -> Scope:
        return replace(self, vector=None, lanes=1, count=None, known={})

    def address(self, read: Read) -> Pointer:
        """Of the first lane's element, unchecked."""
        first = self.first_lane()
        return self.storage[read.tensor].at([first.integer(subscript) for subscript in read.subscripts])

    def stride(self, read: Read, index: str) -> Int:
        """Elements between neighbours along an index on which the subscripts depend linearly."""
        slopes = (coefficient(subscript, index) or 0 for subscript in read.subscripts)
        return sum(slope * step for slope, step in zip(slopes, self.storage[read.tensor].strides, strict=True) if slope)

    def _inside(self, read: Read) -> Value | None:
        condition = self.plan.symbols.bounds(read)
        return self.test(condition) if condition else None

    def _read(self, read: Read) -> Value:
        code, kind = self.code, self.storage[read.tensor].base.kind
        step = self.plan.nest.step(read, self.vector) if self.vector else "still"
        if step == "scattered":
            staging = self.staging.as_kind(kind)
            with code.loop(0, self.count if self.count is not None else self.lanes) as lane:
                code.store(staging + lane, self._lane(lane)._read(read))
            return code.load(
                staging, self.lanes, None if self.count is None else tir.first_lanes(self.count, self.lanes)
            )
        inside, pointer = self._inside(read), self.address(read)
        if step == "still" and inside is None:
            return code.load(pointer)
        if step == "still" and inside is not None:
            result = code.variable(value_of(0, kind))
            with code.when(inside):
                result.set(code.load(pointer))
            return result.get()
        if inside is not None:
            real = inside if self.count is None else inside & tir.first_lanes(self.count, self.lanes)
            return code.load(pointer, self.lanes, real.spread(self.lanes))
        result = code.variable(value_of(0, kind, self.lanes))
        self._masked(lambda mask: result.set(code.load(pointer, self.lanes, mask)))
        return result.get()

    def _lane(self, lane: Value) -> Scope:
        assert self.vector
        return self.first_lane().at({self.vector: self.indices[self.vector] + lane})

    def _masked(self, access: Callable[[Value | None], None]) -> None:
        """Only AVX-512 masks for free. Elsewhere a full vector takes a path of its own."""
        if self.count is None or isinstance(self.count, int) or self.plan.isa.name == "avx512":
            access(None if self.count is None else tir.first_lanes(self.count, self.lanes))
            return
        with self.code.when(self.count >= self.lanes):
            access(None)
        with self.code.otherwise():
            access(tir.first_lanes(self.count, self.lanes))

    def write(self, target: Tensor, value: Value) -> None:
        code, element = self.code, read_of(target)
        kind = self.storage[target.name].base.kind
        stored = code.let(vector_math.narrow(code, value, kind).spread(self.lanes))
        if self.vector and self.plan.nest.step(element, self.vector) == "scattered":
            staging = self.staging.as_kind(kind)
            code.store(staging, stored)
            with code.loop(0, self.count if self.count is not None else self.lanes) as lane:
                code.store(self._lane(lane).address(element), code.load(staging + lane))
        else:
            pointer = self.address(element)
            self._masked(lambda mask: code.store(pointer, stored, mask))

    def prefetch(self, term: Expr, index: str, span: Span) -> None:
        """Ask for the memory that the term reads along an index. The other indices may be past their ends."""
        for read in dict.fromkeys(node for node in ir.walk(term) if isinstance(node, Read) and node != TOTAL):
            direct = not any(isinstance(node, Read) for sub in read.subscripts for node in ir.walk(sub))
            if direct and index in free_indices(read) and self.plan.nest.step(read, index) == "contiguous":
                pointer = self.code.pin(self.at({index: span[0]}).address(read))
                with self.code.loop(0, span[1] - span[0], 64 // tir.BYTES[pointer.kind]) as line:
                    self.code.prefetch(pointer + line)
