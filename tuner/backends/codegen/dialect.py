"""What a target must spell for itself. Everything else about a term is written once, in terms.py."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner.backends.codegen.tir import Int, Operand, Value, compare
from tuner.ops.ir import Expr

Select = Callable[[Value, Value, Operand], Value]


@dataclass(frozen=True)
class Dialect:
    position_kind: str
    """The type of indices and lengths."""
    integer_kind: Callable[[Expr], str]
    """A type in which this integer term, and every part of it, is exact."""
    constant: Callable[[float], Value]
    select: Select
    least: Callable[[Value, Int], Value]
    greatest: Callable[[Value, Int], Value]
    difference: Callable[[Value, Value, tuple[bool, bool]], Value]
    """`a - b`, where each operand that is marked as a product is rounded first, so that equal products cancel."""
    functions: Mapping[str, Callable[..., Value]]
    """On float32, by their names in the expression language. Each takes the builder, and then its operands."""


def extreme(select: Select, op: str, a: Value, b: Value) -> Value:
    """`max` or `min`, which passes a NaN on."""
    wins = a > b if op == "max" else a < b
    return select(wins | compare("!=", a, a), a, b)
