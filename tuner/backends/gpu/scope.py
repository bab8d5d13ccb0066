"""Terms as TIR, for one thread at given indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ragtune.runtime.gpu.plan import MAX_EXTENT
from tuner.backends.cpu.tir import Int, Value, compare
from tuner.backends.gpu.frame import Frame
from tuner.backends.gpu.tir import both, call, choose, greatest, least, position, real
from tuner.lowering.algebra import is_product, reads
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import TOTAL, Stage
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Expr, Index, Length, Number, Read

Words = Mapping[Read, Sequence[Value]]
"""What vector loads gave."""
_ARITHMETIC: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
}  # fmt: skip


def extreme(op: str, a: Value, b: Value) -> Value:
    """`max` or `min`, which passes a NaN on."""
    return choose((a > b if op == "max" else a < b) | compare("!=", a, a), a, b)


def widen(word: Value, dtype: str, lane: int) -> Value:
    if dtype == "float16":
        return call("from_float16", "float32", word >> 16 if lane else word)
    return call("float_of", "float32", word if dtype == "float32" else word & 0xFFFF0000 if lane else word << 16)


def narrow(values: Sequence[Value], dtype: str) -> list[Value]:
    """As words."""
    if dtype == "float32":
        return [call("bits_of", "uint32", value) for value in values]
    return [call(f"pack_{dtype}", "uint32", *pair) for pair in zip(values[::2], values[1::2], strict=True)]


def _magnitude(expr: Expr) -> float:
    """A bound on an integer term and on every part of it."""
    if isinstance(expr, Number):
        return abs(expr.value)
    if not isinstance(expr, Apply):
        return 2**31 if isinstance(expr, Read) else MAX_EXTENT
    sizes = [_magnitude(arg) for arg in expr.args[expr.op == "where" :]]
    return max(math.prod(sizes) if expr.op == "*" else sum(sizes) if expr.op in "+-" else 0, *sizes)


def _kind(*exprs: Expr) -> str:
    return "int32" if max(map(_magnitude, exprs)) < 2**31 else "int64"


@dataclass(frozen=True)
class Scope:
    frame: Frame
    indices: Mapping[str, Value]
    known: dict[Expr, Value] = field(default_factory=dict)

    def at(self, indices: Mapping[str, Int], total: Value | None = None) -> Scope:
        moved = {name: self.frame.code.let(place, "index") for name, place in indices.items()}
        return Scope(self.frame, {**self.indices, **moved}, {} if total is None else {TOTAL: total})

    def number(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self.frame.code.let(self._number(expr))
        return self.known[expr]

    def _number(self, expr: Expr) -> Value:
        if isinstance(expr, Number):
            return real(expr.value)
        if ir.is_condition(expr):
            return choose(self.test(expr), real(1), 0.0)
        if self._is_integer(expr):
            return self.integer(expr).cast("float32")
        if isinstance(expr, Read):
            return self._read(expr, "float32")
        assert isinstance(expr, Apply)
        if expr.op == "where":
            return choose(self.test(expr.args[0]), *map(self.number, expr.args[1:]))
        args = [self.number(arg) for arg in expr.args]
        if expr.op == "-" and any(map(is_product, expr.args)):
            return call("difference", "float32", *args)
        if expr.op in _ARITHMETIC:
            return _ARITHMETIC[expr.op](*args)
        if expr.op in ("maximum", "minimum"):
            return extreme(expr.op[:3], *args)
        return (
            args[0] * -1.0
            if expr.op == "neg"
            else call("fabsf" if expr.op == "abs" else f"{expr.op}f", "float32", *args)
        )

    def integer(self, expr: Expr) -> Value:
        """In 32 bits where that is sure to be exact, and otherwise in 64."""
        frame, kind = self.frame, _kind(expr)
        match expr:
            case Number():
                return position(int(expr.value), kind)
            case Index():
                return frame.segment.number if expr.name == SEGMENT else self.indices[expr.name]
            case Length():
                upto = frame.plan.dims[expr.dim].upto
                return self.indices[upto] + 1 if upto else position(frame.extent(expr.dim))
            case Read():
                return self._read(expr, "int32").cast(kind)
        assert isinstance(expr, Apply)
        args = [self.integer(arg).cast(kind) for arg in expr.args[expr.op == "where" :]]
        x, y = args[0], args[-1]
        match expr.op:
            case "where":
                result = choose(self.test(expr.args[0]), x, y)
            case "//" | "%":
                divisor = frame.code.let(greatest(y, 1))
                rest = frame.code.let(x % divisor)
                below = (rest < 0).cast(kind)
                result = choose(y > 0, rest + below * divisor if expr.op == "%" else x // divisor - below, 0)
            case "neg" | "abs":
                result = 0 - x if expr.op == "neg" else greatest(x, 0 - x)
            case "maximum" | "minimum":
                result = greatest(x, y) if expr.op == "maximum" else least(x, y)
            case _:
                result = _ARITHMETIC[expr.op](x, y)
        return frame.code.let(result)

    def test(self, expr: Expr) -> Value:
        assert isinstance(expr, Apply)
        if expr.op in ir.LOGIC:
            first, *rest = map(self.test, expr.args)
            return ~first if not rest else first & rest[0] if expr.op == "and" else first | rest[0]
        if all(map(self._is_integer, expr.args)):
            return compare(expr.op, *(self.integer(arg).cast(_kind(*expr.args)) for arg in expr.args))
        return compare(expr.op, *map(self.number, expr.args))

    def holds(self, condition: Expr | None) -> Value | None:
        return None if condition is None else self.test(condition)

    def _is_integer(self, expr: Expr) -> bool:
        return TOTAL not in reads(expr) and ir.is_integer(expr, self.frame.plan.symbols.tensors)

    def _read(self, read: Read, kind: str) -> Value:
        plan, code = self.frame.plan, self.frame.code
        inside = plan.symbols.bounds(read, plan.storage.unproven)
        memory, place = self.frame.element(read.tensor, [self.integer(each) for each in read.subscripts])
        value = memory[place]
        if memory.kind == "uint16":
            value = widen(value.cast("uint32"), plan.storage.dtype(read.tensor), 0)
        if inside is None:
            return code.let(value)
        result = code.registers("read", 1, kind, 0)
        with code.when(self.test(inside)):
            result[0] = value
        return code.let(result[0])

    def load(self, index: str, width: int, *terms: Expr) -> Words:
        """Those of the terms' reads that can be vector loads, of `width` lanes from here along the index."""
        storage, found = self.frame.plan.storage, {}
        for read in storage.vector_reads(index, width, *terms):
            memory, place = self.frame.element(read.tensor, [self.integer(each) for each in read.subscripts])
            lanes = storage.lanes_a_word(read.tensor)
            count = min(width // lanes, 4)
            found[read] = [word for n in range(0, width, count * lanes) for word in memory.words(place + n, count)]
        return found

    def lanes(self, index: str | None, width: int, words: Words) -> list[Scope]:
        """A scope for each of `width` steps from here along the index."""
        storage = self.frame.plan.storage
        scopes = [self.at({index: self.indices[index] + lane} if index else {}) for lane in range(width)]
        for read, loaded in words.items():
            share = storage.lanes_a_word(read.tensor)
            for lane, scope in enumerate(scopes):
                scope.known[read] = widen(loaded[lane // share], storage.dtype(read.tensor), lane % share)
        return scopes

    def finish(self, stage: Stage, index: str | None, totals: Sequence[Value | None]) -> None:
        """Compute and store the stage's value, for as many steps from here along the index as there are totals."""
        storage, width, element = self.frame.plan.storage, len(totals), read_of(stage.target)
        scopes = self.lanes(index, width, self.load(index, width, stage.value) if index else {})
        for scope, total in zip(scopes, totals, strict=True):
            scope.known.update({} if total is None else {TOTAL: total})
        values, dtype = [scope.number(stage.value) for scope in scopes], storage.dtype(element.tensor)
        places = [self.frame.element(element.tensor, [s.integer(each) for each in element.subscripts]) for s in scopes]
        if index and width > 1 and storage.is_vector(element, index, width):
            words = narrow(values, dtype)
            for first in range(0, len(words), 4):
                memory, place = places[first * width // len(words)]
                memory.put_words(place, words[first : first + 4])
            return
        for (memory, place), value in zip(places, values, strict=True):
            memory[place] = value if dtype == "float32" else narrow([value, value], dtype)[0].cast("uint16")

    def band(
        self, condition: Expr | None, step: str, row: str | None, rows: Int, offer: tuple[Int, Int]
    ) -> list[Value]:
        """The four edges of the `Band` that a condition leaves of the steps on offer, for `rows` rows from here."""
        start, stop = (self.frame.code.let(end) for end in offer)
        if condition is None:
            return [start, start, stop, stop]
        ends: dict[str, Int] = {START.name: start, STOP.name: stop}
        if row:
            last = least(self.indices[row] + rows, self.frame.extent(row)) - 1
            ends |= {FIRST_ROW.name: self.indices[row], LAST_ROW.name: last}
        band, scope = band_of(condition, step, row), self.at(ends)
        edges = [scope.integer(edge) for edge in (band.start, band.core_start, band.core_stop, band.stop)]
        inside = (least(greatest(edge, start.cast(edge.kind)), stop.cast(edge.kind)) for edge in edges)
        return [self.frame.code.let(edge.cast("int32"), "edge") for edge in inside]

    def inside(self, limits: Mapping[str, int]) -> Value | None:
        """Whether these indices, which move in blocks of these sizes, are short of their ends. None if they must be."""
        dims = self.frame.plan.dims
        uneven = [index for index, size in limits.items() if size > 1 and (dims[index].size or 1) % size]
        return both(*(self.indices[index] < self.frame.extent(index) for index in uneven))
