"""The elements of a result that hang on a close call: a term at a whole number, or nearly equal to another.

`int`, `floor`, a comparison and a rank all jump. A right kernel may round to the other side, and then differ from the
reference by any amount. So the reference runs again with each close call decided the other way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops import ir
from tuner.ops.ir import Apply, Expr, Program, Rank, Read, Reduce
from tuner.ops.reference import ReferenceRows, reference_rows
from tuner.ops.reference_terms import SegmentInterpreter

_JUMPS = ("int", "floor", "<", "<=", ">", ">=")
_CLOSE = 4e-6
"""As a share of the terms' size, where they are computed in float32."""
_CLOSE_PRODUCTS = {"bfloat16": 1e-2, "int8": 3e-2}


def has_jumps(program: Program) -> bool:
    tensors = {tensor.name: tensor for tensor in program.tensors}
    jumps = (n for n in program.nodes() if isinstance(n, Rank) or (isinstance(n, Apply) and n.op in _JUMPS))
    return any(not ir.is_integer(operand, tensors) for node in jumps for operand in ir.children(node))


def close_calls(program: Program, arrays: Mapping[str, Array], exact: ReferenceRows, work_limit: float) -> Array:
    """How far each of `exact`'s values moves. `exact` is what `reference_rows` gave under this limit."""
    moved = np.zeros(exact.values.shape)
    for direction in (-1, 1):
        interpreter = functools.partial(_NudgedInterpreter, direction=direction)
        other = reference_rows(
            program, arrays, work_limit, exact.edges, output=exact.tensor.name, interpreter=interpreter
        )
        with np.errstate(invalid="ignore"):
            moved = np.maximum(moved, np.where(other.values == exact.values, 0, np.abs(other.values - exact.values)))
    return moved


class _NudgedInterpreter(SegmentInterpreter):
    def __init__(
        self, program: Program, number: int, extents: Mapping[str, int], inputs: Callable[[str], Array], direction: int
    ) -> None:
        super().__init__(program, number, extents, inputs)
        self._direction = direction
        self._shares: dict[str, float] = {}
        for statement in program.statements:
            self._shares[statement.target.name] = self._share(statement.value)

    def _share(self, expr: Expr) -> float:
        """How far off a kernel may have this term. It is 0 for one that is only copied from an input."""
        if isinstance(expr, Read):
            return 0.0 if self._program.tensor(expr.tensor).is_integer else self._shares.get(expr.tensor, 0.0)
        inner = max(map(self._share, ir.children(expr)), default=0.0)
        if isinstance(expr, Reduce) and expr.op == "sum":
            return _CLOSE_PRODUCTS.get(self._program.precision, _CLOSE)
        copies = ("neg", "abs", "maximum", "minimum", "where", "max", "min", "topk", *ir.COMPARISONS, *ir.LOGIC)
        computes = isinstance(expr, ir.Scatter) or (isinstance(expr, Apply | Reduce) and expr.op not in copies)
        return max(inner, _CLOSE) if computes else inner

    def _apply(self, expr: Apply, values: list[Array]) -> Array:
        if expr.op in _JUMPS and any(value.dtype.kind == "f" for value in values):
            margin = max(map(self._share, expr.args)) * _sizes(values[0], None)
            values = [values[0] + self._direction * margin, *values[1:]]
        return super()._apply(expr, values)

    def _order(self, expr: Rank, terms: Array, mask: Array) -> Array:
        """Each run of nearly equal terms is rotated by one, so that every one of them changes its rank."""
        order, axis = super()._order(expr, terms, mask), self._axes[expr.index]
        if terms.dtype.kind != "f" or not (share := self._share(expr.term)):
            return order
        ranked = np.moveaxis(np.take_along_axis(np.where(mask, terms, np.nan), order, axis), axis, -1)
        joined = ranked[..., :-1] - ranked[..., 1:] <= share * _sizes(ranked, -1)[..., 1:]
        places, edge = np.arange(ranked.shape[-1]), np.zeros((*joined.shape[:-1], 1), bool)
        first = np.maximum.accumulate(np.where(np.concatenate([edge, joined], -1), 0, places), -1)
        ends = np.where(np.concatenate([joined, edge], -1), len(places), places)
        last = np.minimum.accumulate(ends[..., ::-1], -1)[..., ::-1]
        rotated = first + (places - first + self._direction) % (last - first + 1)
        return np.take_along_axis(order, np.moveaxis(rotated, -1, axis), axis)


def _sizes(values: Array, axis: int | None) -> Array:
    """Each value's own, and that of its fellows: one that is nearly 0 has usually cancelled."""
    finite = np.where(np.isfinite(values), np.abs(values), 0)
    sizes: Array = finite + np.median(finite, axis, keepdims=True)
    return sizes
