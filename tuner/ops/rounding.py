"""How far float32 alone may take a right kernel from the reference, on given inputs.

Hard inputs make many expressions ill-conditioned: a sum overflows, or a difference is all rounding error. To tell that
from a fault, the reference runs again a few times with such errors put in at random, as in Monte Carlo arithmetic.
The errors are somewhat larger than real ones, but break none of the rules that `ir.py` lists.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops import ir
from tuner.ops.ir import Apply, Expr, Index, Number, Program, Rank, Read, Reduce
from tuner.ops.reference import ReferenceRows, reference_rows
from tuner.ops.reference_terms import IndexPositions, SegmentInterpreter, factors_of
from tuner.ops.samples import dtype_of

_RUNS = 8
_MARGIN = 4
_FLOAT32 = np.finfo(np.float32)
_FUNCTION_ERROR = 2.0**-21
_SUM_ERROR = 2.0**-22
_PRODUCT_ERRORS = {"bfloat16": 2.0**-8, "int8": 2.0**-7}
_INT8_ERF_ERROR = 2.0**-12
_RANGES = {"tanh": (-1.0, 1.0), "erf": (-1.0, 1.0), "sigmoid": (0.0, 1.0)}
_APPROXIMATE = ("/", "sqrt", "exp", "log", "tanh", "erf", "pow", "sigmoid", "silu")
_POWERS = ("exp", "sigmoid", "silu")
_ANGLE_ERROR = 2.0**-50


def leeway(program: Program, arrays: Mapping[str, Array], exact: ReferenceRows, work_limit: float) -> float:
    """The largest error to expect. `exact` is what `reference_rows` gave under this limit.

    It is infinite if rounding can make a finite result NaN or infinite, or make a NaN of what is ranked or compared.
    """
    finite, largest = np.isfinite(exact.values), 0.0
    for seed in range(_RUNS):
        interpreter = functools.partial(_RoundingInterpreter, rng=np.random.default_rng(seed))
        try:
            rounded = reference_rows(program, arrays, work_limit, exact.edges, 0, exact.tensor.name, interpreter).values
        except _HiddenOverflow:
            return math.inf
        with np.errstate(all="ignore"):
            stored = rounded.astype(dtype_of(exact.tensor)).astype(np.float64)
        if not np.isfinite(stored[finite]).all():
            return math.inf
        largest = max(largest, float(np.abs(stored[finite] - exact.values[finite]).max(initial=0)))
    return _MARGIN * largest


class _HiddenOverflow(Exception):
    """A NaN stands for whatever a kernel gets from an overflow, but an integer that is made from it looks certain."""


class _RoundingInterpreter(SegmentInterpreter):
    def __init__(
        self,
        program: Program,
        number: int,
        extents: Mapping[str, int],
        inputs: Callable[[str], Array],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(program, number, extents, inputs)
        self._exact, self._rng = SegmentInterpreter(program, number, extents, inputs), rng
        self._subtracted = _subtracted_means(program)

    def value(self, expr: Expr, scope: IndexPositions) -> Array:
        value = super().value(expr, scope)
        for operand in _deciding(expr):
            if (np.isnan(self.value(operand, scope)) & ~np.isnan(self._exact.value(operand, scope))).any():
                raise _HiddenOverflow
        if value.dtype.kind != "f":
            return value
        match expr:
            case Number():
                return _float32(value)
            case Apply(op="+" | "-" | "*"):
                # In proportion to the real error, so what is exact stays so. A multiply-add has none.
                rounded = _float32(value)
                moved = value + (rounded - value) * self._rng.uniform(-2, 2, value.shape)
                return np.where(np.isfinite(rounded) & (rounded != 0), moved, rounded)
            case Apply(op="erf" | "gelu", args=(argument,)) if self._program.precision == "int8":
                size = 1.0 if expr.op == "erf" else np.abs(self._exact.value(argument, scope))
                moved = _float32(value + _INT8_ERF_ERROR * size * self._rng.uniform(-1, 1, value.shape))
                return moved.clip(*_RANGES.get(expr.op, (-np.inf, np.inf)))
            case Apply(op=op) if op in _APPROXIMATE:
                return self._approximated(value, op in _POWERS).clip(*_RANGES.get(op, (-np.inf, np.inf)))
            case Apply(op="sin" | "cos" | "gelu", args=(argument,)):
                size = np.abs(self._exact.value(argument, scope))
                error = _FUNCTION_ERROR * size if expr.op == "gelu" else _FUNCTION_ERROR + _ANGLE_ERROR * size
                return _float32(value + error * self._rng.uniform(-1, 1, value.shape))
            case Reduce(op="logsumexp"):
                return _float32(value + _FUNCTION_ERROR * self._rng.uniform(-1, 1, value.shape))
            case Reduce(op="softmax"):
                return self._approximated(value, True)
            case Reduce(op="sum" | "mean"):
                return self._summed(expr, scope, value)
        return value

    def _as_float(self, value: Array) -> Array:
        return value if value.dtype.kind == "f" else _float32(value)

    def scatter(self, statement: ir.Statement, into: Array) -> None:
        """A sum is rounded in proportion to its terms, which may cancel."""
        super().scatter(statement, into)
        scatter = statement.value
        assert isinstance(scatter, ir.Scatter)
        if scatter.adds and not statement.target.is_integer:
            sizes = np.zeros_like(into)
            self._exact.scatter(replace(statement, value=replace(scatter, term=Apply("abs", (scatter.term,)))), sizes)
            errors = np.where(sizes < _FLOAT32.max / 64, _SUM_ERROR * sizes, np.nan)
            into[...] = _float32(into + errors * self._rng.uniform(-1, 1, into.shape))

    def _approximated(self, value: Array, is_power: bool) -> Array:
        """A power's error grows with its exponent."""
        error = _FUNCTION_ERROR * (1 + np.abs(np.log(value.clip(_FLOAT32.tiny))) if is_power else 1)
        return _float32(value * (1 + error * self._rng.uniform(-1, 1, value.shape)))

    def _summed(self, expr: Reduce, scope: IndexPositions, value: Array) -> Array:
        """A kernel may take the terms, and each term's factors, in any order."""
        count, factors = self._extents[expr.index], factors_of(expr.term)
        sizes = [self._exact.value(_over(expr, "max", Apply("abs", (factor,))), scope) for factor in factors]
        error = _PRODUCT_ERRORS.get(self._program.precision, _SUM_ERROR) if len(factors) > 1 else _SUM_ERROR
        largest_sum = math.prod(sizes) * (count if expr.op == "sum" else 1)
        amplitude = np.where(largest_sum > 0, error * largest_sum + 4 * count * float(_FLOAT32.tiny), 0)
        value = value + amplitude * self._rng.uniform(-1, 1, np.broadcast_shapes(value.shape, amplitude.shape))
        if expr in self._subtracted:
            value = value.clip(*(self.value(_over(expr, op, expr.term), scope) for op in ("min", "max")))
        elif expr.op == "mean" and isinstance(expr.term, Read):
            return _float32(value)  # It cannot overflow.
        overflows = ~(2 * count * math.prod(np.maximum(size, 1) for size in sizes) < _FLOAT32.max)
        for node in ir.walk(expr.term):
            if isinstance(node, Apply) and node.op == "/" and ir.free_indices(node) <= {*scope, expr.index}:
                # In a product it is computed by a reciprocal, which underflows for a huge divisor.
                divisor = self._exact.value(_over(expr, "max", Apply("abs", node.args[1:])), scope)
                overflows = overflows | (divisor * _FLOAT32.tiny > 0.5)
        return np.where(overflows, np.nan, _float32(value))


def _deciding(expr: Expr) -> tuple[Expr, ...]:
    """The terms whose NaNs need not reach the value of `expr`."""
    if isinstance(expr, Rank):
        return (_over(expr, "max", expr.term),)
    return expr.args if isinstance(expr, Apply) and expr.op in ("int", *ir.COMPARISONS) else ()


def _over(reduction: Reduce, op: str, term: Expr) -> Reduce:
    return Reduce(op, reduction.index, term, reduction.condition)


def _float32(value: Array) -> Array:
    """As a kernel holds it, with no subnormal numbers."""
    rounded = value.astype(np.float32).astype(np.float64)
    return np.where(np.abs(rounded) < _FLOAT32.tiny, 0.0, rounded)


def _subtracted_means(program: Program) -> set[Expr]:
    """Those that are used in no other way."""
    nodes = list(program.nodes())
    subtractions = Counter(node.args[1] for node in nodes if isinstance(node, Apply) and node.op == "-")
    only_subtracted = {node for node, uses in Counter(nodes).items() if subtractions[node] == uses}
    found = set(only_subtracted)
    for statement in program.statements:
        reads = [node for node in nodes if isinstance(node, Read) and node.tensor == statement.target.name]
        plain = all(isinstance(subscript, Index) for read in reads for subscript in read.subscripts)
        if reads and plain and only_subtracted.issuperset(reads):
            found.add(statement.value)
    return {node for node in found if isinstance(node, Reduce) and node.op == "mean"}
