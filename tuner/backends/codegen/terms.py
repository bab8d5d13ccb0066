"""Pointwise terms as code, for every target.

A function of the expression language that can be made of others is a case of `Terms._apply`. Any other is an entry in
each dialect's `functions`.
"""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, Self

from tuner.backends.codegen.dialect import V, extreme
from tuner.backends.codegen.storage import Segment
from tuner.lowering.algebra import is_product, reads, rewrite
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, Band, band_of
from tuner.lowering.stages import PRODUCT, TOTAL
from tuner.ops import ir
from tuner.ops.ir import Apply, Expr, Index, Length, Number, Read, Tensor

QUOTIENT = "@quotient"
"""A division that is rounded as IEEE 754 says. It is among a dialect's functions."""


def _bits(kind: str) -> int:
    return int(kind.rpartition("int")[2])


def _is_power_of_two(number: float) -> bool:
    return number > 0 and int(number).bit_count() == 1


class Terms(ABC, Generic[V]):
    """Terms at given indices of one segment. A target's scope adds how it reads memory."""

    segment: Segment[V]
    indices: Mapping[str, V | int]
    known: dict[Expr, V]
    """The terms that have been computed at these indices."""

    @abstractmethod
    def at(self, indices: Mapping[str, V | int]) -> Self: ...

    @abstractmethod
    def read(self, read: Read) -> V:
        """As float32, or in an integer type if the tensor has one. It is 0 outside the tensor."""

    def number(self, expr: Expr) -> V:
        """The term in float32."""
        if expr not in self.known:
            self.known[expr] = self.segment.code.let(self._number(expr))
        return self.known[expr]

    def _number(self, expr: Expr) -> V:
        dialect = self.segment.dialect
        if isinstance(expr, Number):
            return dialect.constant(expr.value)
        if ir.is_condition(expr):
            return dialect.select(self.test(expr), dialect.constant(1), 0.0)
        if self.is_integer(expr):
            return self._integer_as_float(expr)
        if isinstance(expr, Read):
            return self.read(expr)
        assert isinstance(expr, Apply)
        return self._apply(expr)

    def _integer_as_float(self, expr: Expr) -> V:
        return self.integer(expr).cast("float32")

    def _apply(self, expr: Apply) -> V:
        code, dialect = self.segment.code, self.segment.dialect
        if expr.op == "where":
            return dialect.select(self.test(expr.args[0]), *map(self.number, expr.args[1:]))
        if expr.op == "floor":
            return self._floor(expr.args[0])
        operands = [self.number(arg) for arg in expr.args]
        match expr.op, operands:
            case "+" | "*", (x, y):
                return x + y if expr.op == "+" else x * y
            case "-", (x, y):
                return dialect.difference(x, y, (is_product(expr.args[0]), is_product(expr.args[1])))
            case "neg", (x,):
                return x * -1.0
            case "maximum" | "minimum", (x, y) if isinstance(expr.args[1], Number):  # only x can be a NaN
                return dialect.select(x < y if expr.op == "maximum" else x > y, y, x)
            case "maximum" | "minimum", (x, y):
                return extreme(dialect.select, dialect.compare, "max" if expr.op == "maximum" else "min", x, y)
            case "sigmoid" | "silu", (x,):
                power = code.let(dialect.functions["exp"](code, x * -1.0))
                return dialect.functions["/"](code, x if expr.op == "silu" else dialect.constant(1), power + 1.0)
            case "gelu", (x,):
                return x * 0.5 * (dialect.functions["erf"](code, code.let(x * math.sqrt(0.5))) + 1.0)
            case "pow", (x, _) if isinstance(times := expr.args[1], Number) and times.value in (1, 2, 3):
                return functools.reduce(operator.mul, [x] * int(times.value))
        return dialect.functions[expr.op](code, *operands)

    def _floor(self, term: Expr) -> V:
        """A quotient that is a whole number must come out as one, which a product with a reciprocal may not."""

        def exactly(node: Expr) -> Expr:
            return Apply(QUOTIENT, node.args) if isinstance(node, Apply) and node.op == "/" else node

        code = self.segment.code
        return code.let(self.segment.dialect.functions["floor"](code, self.number(rewrite(term, exactly))))

    def stored(self, target: Tensor, expr: Expr) -> V:
        """The term as the target takes it: an integer, or float32."""
        return self.integer(expr) if target.is_integer and expr != TOTAL else self.number(expr)

    def integer(self, expr: Expr) -> V:
        segment, position = self.segment, self.segment.dialect.position
        kind = segment.dialect.integer_kind(expr)
        match expr:
            case Number():
                return position(int(expr.value), kind)
            case Index():
                return self._index(expr.name)
            case Length():
                upto = segment.symbols.dims[expr.dim].upto
                return self._index(upto) + 1 if upto else position(segment.extent(expr.dim), kind)
            case Read():
                return self.read(expr).cast(kind)
        assert isinstance(expr, Apply)
        return segment.code.let(self._apply_to_integers(expr, kind))

    def _index(self, name: str) -> V:
        dialect = self.segment.dialect
        return dialect.position(self.indices[name], dialect.position_kind)

    def _apply_to_integers(self, expr: Apply, kind: str) -> V:
        dialect = self.segment.dialect
        if expr.op == "where":
            test = self.test(expr.args[0])
            return dialect.select(test, *(self.integer(arg).cast(kind) for arg in expr.args[1:]))
        if ir.is_condition(expr):
            return dialect.select(self.test(expr), dialect.position(1, kind), 0)
        if expr.op == "int":
            whole, limit = self._floor(expr.args[0]), dialect.constant(ir.LARGEST_WHOLE)
            return dialect.select(whole > limit * -1.0, dialect.select(whole < limit, whole, limit), limit * -1.0).cast(
                kind
            )
        match expr.op, [self.integer(arg).cast(kind) for arg in expr.args]:
            case "neg" | "abs", (x,):
                negated = self._combined(Apply("-", (Number(0), *expr.args)), dialect.position(0, kind), x)
                return negated if expr.op == "neg" else dialect.greatest(x, negated)
            case "maximum", (x, y):
                return dialect.greatest(x, y)
            case "minimum", (x, y):
                return dialect.least(x, y)
            case "//" | "%", (x, y) if isinstance(divisor := expr.args[1], Number) and _is_power_of_two(divisor.value):
                return x >> int(divisor.value).bit_length() - 1 if expr.op == "//" else x & int(divisor.value) - 1
            case "//" | "%", (x, y) if isinstance(expr.args[1], Number | Length):
                return self._floored(expr.op, x, y)
            case "//" | "%", (x, y):
                return self._divided(expr, x, y)
            case _, (x, y):
                return self._combined(expr, x, y)
        raise ValueError(f"{expr.op} is not an operation on integers")

    def _combined(self, expr: Apply, x: V, y: V) -> V:
        return x + y if expr.op == "+" else x - y if expr.op == "-" else x * y

    def _divided(self, expr: Apply, x: V, y: V) -> V:
        """`//` or `%` by any integer. The machine never divides by 0, nor by -1, whose quotient can overflow."""
        code, select, compare = self.segment.code, self.segment.dialect.select, self.segment.dialect.compare
        is_usual = compare("!=", y, 0) & compare("!=", y, -1)
        divisor = code.let(select(is_usual, y, 1))
        rest = code.let(x % divisor)
        rounded_up = compare("!=", rest, 0) & ((rest ^ divisor) < 0)
        if expr.op == "%":
            return select(rounded_up, rest + divisor, rest)
        product = self._combined(Apply("*", expr.args), x, y)
        return select(is_usual, x // divisor - rounded_up.cast(x.kind), product)

    def _floored(self, op: str, x: V, y: V) -> V:
        """A division that rounds down, where the machine's rounds towards zero. It is 0 unless `y` is positive."""
        code, dialect = self.segment.code, self.segment.dialect
        divisor = code.let(dialect.greatest(y, 1))
        rest = code.let(x % divisor)
        if op == "%":
            result = dialect.select(rest < 0, rest + divisor, rest)
        else:
            result = x // divisor + (rest >> (_bits(rest.kind) - 1))  # the shift gives -1 if the rest is negative
        return dialect.select(y > 0, result, 0)

    def test(self, expr: Expr) -> V:
        assert isinstance(expr, Apply)
        if expr.op == "not":
            return ~self.test(expr.args[0])
        if expr.op in ir.LOGIC:
            left, right = map(self.test, expr.args)
            return left & right if expr.op == "and" else left | right
        if all(map(self.is_integer, expr.args)):
            return self._compare_integers(expr)
        return self.segment.dialect.compare(expr.op, *map(self.number, expr.args))

    def _compare_integers(self, expr: Apply) -> V:
        sides = [self.integer(arg) for arg in expr.args]
        kind = max((side.kind for side in sides), key=_bits)
        return self.segment.dialect.compare(expr.op, *(side.cast(kind) for side in sides))

    def holds(self, condition: Expr | None) -> V | None:
        return None if condition is None else self.test(condition)

    def band(
        self,
        condition: Expr,
        step: str,
        offered: tuple[V | int, V | int],
        row: str | None,
        rows: tuple[V | int, V | int],
    ) -> tuple[Band, Self]:
        """What the condition leaves these rows of the steps on offer, and the scope that gives its edges' values."""
        ends = {START.name: offered[0], STOP.name: offered[1], FIRST_ROW.name: rows[0], LAST_ROW.name: rows[1] - 1}
        return band_of(condition, step, row), self.at(ends)

    def is_integer(self, expr: Expr) -> bool:
        return {TOTAL, PRODUCT}.isdisjoint(reads(expr)) and ir.is_integer(expr, self.segment.symbols.tensors)
