"""How wide an integer term can get. A GPU counts in 32 bits where it can."""

from __future__ import annotations

import math

from ragtune.runtime.executors.gpu.plan import MAX_EXTENT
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
