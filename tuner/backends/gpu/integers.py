"""Integers in C, where a signed overflow is undefined. A compiler that met one could drop the test of a subscript."""

from __future__ import annotations

import math
from collections.abc import Callable

from ragtune.runtime.executors.gpu.plan import MAX_EXTENT
from tuner.backends.codegen.dialect import Select
from tuner.backends.codegen.tir import Builder, Value, compare, position
from tuner.ops.ir import LARGEST_WHOLE, Apply, Expr, Number, Read, is_condition


def kind_of(term: Expr) -> str:
    return "int32" if _magnitude(term) < 2**31 else "int64"


def may_wrap(term: Expr) -> bool:
    return _magnitude(term) >= 2**63


def _magnitude(expr: Expr) -> float:
    """A bound on an integer term and on every part of it."""
    if isinstance(expr, Number):
        return abs(expr.value)
    if not isinstance(expr, Apply):
        return 2**63 if isinstance(expr, Read) else MAX_EXTENT
    if is_condition(expr):
        return 1
    if expr.op == "int":
        return LARGEST_WHOLE
    sizes = [_magnitude(arg) for arg in (expr.args[1:] if expr.op == "where" else expr.args)]
    if expr.op == "*":
        return max(math.prod(sizes), *sizes)
    return sum(sizes) if expr.op in ("+", "-") else max(sizes)


def wrapping(arithmetic: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """Of two int64."""
    return arithmetic(x.cast("uint64"), y.cast("uint64")).cast("int64")


def negated(x: Value) -> Value:
    return wrapping(Value.__sub__, position(0, "int64"), x)


def lowest() -> Value:
    """C has no literal for it."""
    return position(1 - 2**63, "int64") - 1


def divided(code: Builder, select: Select, op: str, x: Value, y: Value) -> Value:
    """`//` or `%` of any two int64. The machine never divides by 0, nor by -1, whose quotient can overflow."""
    is_usual = code.let(compare("!=", y, 0) & compare("!=", y, -1))
    divisor = code.let(select(is_usual, y, 1))
    rest = code.let(x % divisor)
    rounded_up = compare("!=", rest, 0) & ((rest ^ divisor) < 0)
    if op == "%":
        return select(rounded_up, rest + divisor, rest)
    return select(is_usual, x // divisor - rounded_up.cast("int64"), wrapping(Value.__mul__, x, y))
