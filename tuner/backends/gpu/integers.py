"""Integers in C, where a signed overflow is undefined. A compiler that met one could drop the test of a subscript."""

from __future__ import annotations

import math
from collections.abc import Callable

from ragtune.runtime.executors.gpu.plan import MAX_EXTENT
from tuner.backends.codegen.tir import Value, position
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


def lowest() -> Value:
    """C has no literal for it."""
    return position(1 - 2**63, "int64") - 1
