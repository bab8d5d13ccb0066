"""Rewriting and index arithmetic on expressions that hold no reduction."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tuner.ops.ir import Apply, Dim, Expr, Index, Length, Number, Read, children, free_indices, walk, with_children

Interval = tuple[Expr, Expr]
"""The least and the greatest value, inclusive."""

_FOLD: dict[str, Callable[..., int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "neg": operator.neg, "minimum": min, "maximum": max,
}  # fmt: skip
_ON_ARRAYS: dict[str, Callable[..., Any]] = _FOLD | {
    "minimum": np.minimum, "maximum": np.maximum, "abs": np.abs, "where": np.where, "and": np.logical_and,
    "or": np.logical_or, "not": np.logical_not, "<": np.less, "<=": np.less_equal, ">": np.greater,
    ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
}  # fmt: skip


def make(op: str, *operands: Expr | int) -> Expr:
    """`op` applied, with whole-number constants folded."""
    args = tuple(Number(x) if isinstance(x, int) else x for x in operands)
    if op in _FOLD and all(isinstance(arg, Number) and isinstance(arg.value, int) for arg in args):
        return Number(_FOLD[op](*(arg.value for arg in args if isinstance(arg, Number))))
    if (op in ("+", "-") and args[1] == Number(0)) or (op in ("*", "//") and args[1] == Number(1)):
        return args[0]
    return Apply(op, args)


def join(op: str, terms: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(make, op), terms)


def parts(op: str, expr: Expr | None) -> list[Expr]:
    """The operands of a chain of `op`."""
    if isinstance(expr, Apply) and expr.op == op:
        return [part for arg in expr.args for part in parts(op, arg)]
    return [] if expr is None else [expr]


def factors_of(term: Expr) -> list[Expr]:
    """The operands of a chain of products, with a divisor as its reciprocal."""
    if isinstance(term, Apply) and term.op == "/":
        return [*factors_of(term.args[0]), Apply("/", (Number(1.0), term.args[1]))]
    factors = parts("*", term)
    return factors if len(factors) == 1 else [part for factor in factors for part in factors_of(factor)]


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply the rule to every node, leaves first."""
    return rule(with_children(expr, tuple(rewrite(child, rule) for child in children(expr))))


def substitute(expr: Expr, indices: Mapping[str, Expr]) -> Expr:
    return rewrite(expr, lambda node: indices.get(node.name, node) if isinstance(node, Index) else node)


def swap(expr: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(expr, lambda node: new if node == old else node)


def reads(*exprs: Expr) -> list[Read]:
    return [node for expr in exprs for node in walk(expr) if isinstance(node, Read)]


def subscript_reads(expr: Expr) -> list[Read]:
    """The reads that go into a subscript."""
    return [inner for read in reads(expr) for inner in reads(*read.subscripts)]


def is_product(expr: Expr) -> bool:
    """Whether it may end in a multiplication, which a compiler would merge with an addition that follows.

    Back ends round such an operand of a subtraction first. Otherwise `a * b - a * b` would not be 0.
    """
    return isinstance(expr, Apply) and expr.op in ("*", "/", "neg")


def as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def coefficient(expr: Expr, index: str) -> int | None:
    """How much the expression grows when the index grows by 1, if that is a constant."""
    if index not in free_indices(expr):
        return 0
    match expr:
        case Index():
            return 1
        case Apply(op="+" | "-" | "neg"):
            slopes = [coefficient(arg, index) for arg in expr.args]
            return None if None in slopes else _FOLD[expr.op](*slopes)
        case Apply(op="*", args=(Number(value=int() as factor), other) | (other, Number(value=int() as factor))):
            slope = coefficient(other, index)
            return None if slope is None else slope * factor
    return None


def constant_of(expr: Expr) -> int | None:
    """The value of a sum of lengths and numbers, if the lengths cancel."""
    if not is_index_arithmetic(expr):
        return None
    named = rewrite(expr, lambda node: Index(f"@{node.dim}") if isinstance(node, Length) else node)
    if any(coefficient(named, name) != 0 for name in free_indices(named)):
        return None
    return int(evaluate(named, dict.fromkeys(map(Index, free_indices(named)), 0)))


def interval(expr: Expr, ranges: Mapping[str, Interval]) -> Interval | None:
    """Bounds on an integer expression while these indices move. None if it is gathered from memory."""
    if not free_indices(expr) & ranges.keys():
        return expr, expr
    if isinstance(expr, Index):
        return ranges[expr.name]
    if not isinstance(expr, Apply):
        return None
    found = [bounds for arg in expr.args if (bounds := interval(arg, ranges))]
    if len(found) < len(expr.args):
        return None
    (low, high), (other_low, other_high) = found[0], found[-1]
    if expr.op in ("//", "%") and not isinstance(expr.args[1], Number | Length):
        return None  # Any other divisor may be negative, or move.
    match expr.op:
        case "+" | "minimum" | "maximum" | "//":
            return make(expr.op, low, other_low), make(expr.op, high, other_high)
        case "-":
            return make("-", low, other_high), make("-", high, other_low)
        case "neg":
            return make("neg", high), make("neg", low)
        case "abs":
            return join("maximum", (Number(0), low, make("neg", high))), make("maximum", high, make("neg", low))
        case "%":
            return Number(0), make("maximum", make("-", other_high, 1), 0)
        case "*" if any(isinstance(arg, Number) for arg in expr.args):
            ends = make("*", low, other_low), make("*", high, other_high)
            return ends[::-1] if any(isinstance(arg, Number) and arg.value < 0 for arg in expr.args) else ends
    return None


def is_index_arithmetic(expr: Expr) -> bool:
    """Whether `evaluate` takes it."""
    return all(node.op in _ON_ARRAYS if isinstance(node, Apply) else not isinstance(node, Read) for node in walk(expr))


def evaluate(expr: Expr, values: Mapping[Expr, Any]) -> Any:
    """Index arithmetic on NumPy arrays. `values` has every Index and Length."""
    if isinstance(expr, Number):
        return expr.value
    if not isinstance(expr, Apply):
        return values[expr]
    return _ON_ARRAYS[expr.op](*(evaluate(arg, values) for arg in expr.args))


def extent_of(dim: Dim) -> int | str:
    """A size, or a name for one. Dimensions with equal values here have equal extents."""
    if dim.block:
        return f"{dim.offsets} {'%' if dim.within else '//'} {dim.block}"
    return dim.size or dim.offsets or dim.name.partition("'")[0]


def _crosses_blocks(subscript: Expr, dim: Dim, dims: Mapping[str, Dim]) -> bool:
    """Whether it turns a block and a place in it into a position in the segment, or the other way round."""
    match subscript:
        case Apply(op="+", args=(Apply(op="*", args=(Index(name=counter), Number(value=block))), Index(name=place))):
            inner = dims.get(place, dim)
            return (inner.within, inner.block, inner.offsets) == (counter, block, extent_of(dim))
        case Apply(op="//" | "%", args=(Index(name=whole), Number(value=block))) if whole in dims:
            return extent_of(dim) == f"{extent_of(dims[whole])} {subscript.op} {block}"
    return False


def stays_inside(subscript: Expr, dim: Dim, dims: Mapping[str, Dim]) -> bool:
    """Whether the subscript is certain to fall within the dimension."""
    if isinstance(subscript, Index) and subscript.name in dims and extent_of(dims[subscript.name]) == extent_of(dim):
        return True
    if _crosses_blocks(subscript, dim, dims):
        return True
    match subscript:
        case Apply(op="%", args=(_, Number(value=divisor))) if 0 < divisor <= (dim.size or 0):
            return True
    sizes = {name: dims[name].size for name in free_indices(subscript) if name in dims}
    match interval(subscript, {name: (Number(0), Number(size - 1)) for name, size in sizes.items() if size}):
        case (Number(value=low), Number(value=high)):
            return 0 <= low <= high < (dim.size or 0)
    return False
