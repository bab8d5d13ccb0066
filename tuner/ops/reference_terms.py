"""The interpreter behind the reference: the terms of one segment, in float64, on demand.

Every value is an array with one axis for each of the program's dimensions, of size 1 where it does not vary. A
scope gives each index the sorted positions that it runs over, so any block of any tensor can be asked for, and only
what that block needs is computed. A term that would make too big an array is done in halves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

from ragtune.runtime.arrays import Array
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Apply, Expr, Index, Length, Number, Program, Rank, Read, Reduce, Scatter, Tensor

IndexPositions = Mapping[str, NDArray[np.int64]]

BLOCK_ELEMENTS = 1 << 21
_CACHED_ELEMENTS = 1 << 22
_CACHED_BLOCKS = 64


def _rounded_down(x: Array) -> Array:
    return np.fmin(np.fmax(np.floor(x), -ir.LARGEST_WHOLE), ir.LARGEST_WHOLE).astype(np.int64)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.true_divide, "//": np.floor_divide, "%": np.mod,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "neg": np.negative, "abs": np.abs,
    "exp": np.exp, "log": np.log, "sqrt": np.sqrt, "tanh": np.tanh, "erf": scipy.special.erf,
    "maximum": np.maximum, "minimum": np.minimum, "where": np.where, "sin": np.sin, "cos": np.cos, "floor": np.floor,
    "pow": np.power, "sigmoid": scipy.special.expit, "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x), "int": _rounded_down,
}  # fmt: skip
_FOLDS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0.0),
    "mean": (np.add, 0.0),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
    "logsumexp": (np.logaddexp, -np.inf),
    "int_sum": (np.add, 0),
    "int_max": (np.maximum, np.iinfo(np.int64).min),
    "int_min": (np.minimum, np.iinfo(np.int64).max),
}


def exact_dtype(tensor: Tensor) -> type[np.generic]:
    return np.int64 if tensor.is_integer else np.float64


class SegmentInterpreter:
    def __init__(self, program: Program, number: int, extents: Mapping[str, int], inputs: Callable[[str], Array]):
        """`inputs` gives this segment's part of an input or of a batch-wide tensor: dense, and without its `b` axis."""
        self._program, self._number, self._extents, self._inputs = program, number, extents, inputs
        self._axes = {name: axis for axis, name in enumerate(program.dims)}
        self._statements = {each.target.name: each for each in program.statements if not each.target.batch_wide}
        self._scattered: dict[str, Array] = {}
        self._blocks: dict[tuple[Any, ...], Array] = {}

    def block(self, name: str, positions: Sequence[NDArray[np.int64]]) -> Array:
        """The part of a tensor at every combination of these positions, one list for each dimension but `b`."""
        statement = self._statements.get(name)
        if statement is None or isinstance(statement.value, Scatter):
            block = self._inputs(name) if statement is None else self._own_scatter(statement)
            for axis, wanted in enumerate(positions):
                block = _take(block, wanted, axis)
            return block.astype(exact_dtype(self._program.tensor(name)), copy=False)
        key = (name, *(wanted.tobytes() for wanted in positions))
        if key not in self._blocks:
            value = self.computed(statement, positions)
            while (
                len(self._blocks) >= _CACHED_BLOCKS
                or sum(block.size for block in self._blocks.values()) > _CACHED_ELEMENTS
            ):
                del self._blocks[next(iter(self._blocks))]
            self._blocks[key] = value
        return self._blocks[key]

    def computed(self, statement: ir.Statement, positions: Sequence[NDArray[np.int64]]) -> Array:
        dims = [dim for dim in statement.target.dims if dim != SEGMENT]
        scope = dict(zip(dims, positions, strict=True))
        shape = [len(scope[dim]) if dim in scope else 1 for dim in self._axes]
        value = self.value(statement.value, scope) if all(shape) else np.zeros(shape)
        for dim in dims:
            if (row := self._program.dims[dim].upto) and row in scope:
                value = np.where(self._index(dim, scope) <= self._index(row, scope), value, 0)
        value = np.broadcast_to(self._stored(value, statement.target), shape)
        value = np.moveaxis(value, [self._axes[dim] for dim in dims], range(len(dims)))
        return value.reshape([len(wanted) for wanted in positions])

    def scatter(self, statement: ir.Statement, into: Array) -> None:
        """This segment's terms. `into` is dense, and has no `b` axis."""
        scatter, target = statement.value, statement.target
        assert isinstance(scatter, Scatter)
        scope = {name: np.arange(self._extents[name]) for name in scatter.indices}
        count = math.prod(map(len, scope.values()))
        if not count or not into.size:
            return
        parts = [scope]
        if count > BLOCK_ELEMENTS:
            first = scatter.indices[0]
            pieces = np.array_split(scope[first], min(len(scope[first]), 1 + count // BLOCK_ELEMENTS))
            parts = [{**scope, first: piece} for piece in pieces]
        order = [self._axes[name] for name in scope]
        for part in parts:
            element = Read(target.name, scatter.subscripts)
            place = self._scalar(0)
            for subscript, dim in self._subscripts(element):
                place = place * self._extents[dim] + self.value(subscript, part)
            columns = place, self._stored(self.value(scatter.term, part), target), self._inside(element, part)
            places, terms, inside = (
                np.moveaxis(each, order, range(len(order))).reshape(-1) for each in np.broadcast_arrays(*columns)
            )
            if scatter.adds:
                np.add.at(into.reshape(-1), places[inside], terms[inside])
            else:  # Of repeated places, NumPy keeps the last.
                into.reshape(-1)[places[inside]] = terms[inside]

    def _own_scatter(self, statement: ir.Statement) -> Array:
        target = statement.target
        if target.name not in self._scattered:
            total = np.zeros([self._extents[dim] for dim in target.dims if dim != SEGMENT], exact_dtype(target))
            self.scatter(statement, total)
            self._scattered[target.name] = total
        return self._scattered[target.name]

    def _stored(self, value: Array, target: Tensor) -> Array:
        return value.astype(np.int64, copy=False) if target.is_integer else self._as_float(value)

    def _as_float(self, value: Array) -> Array:
        return value.astype(np.float64, copy=False)

    def value(self, expr: Expr, scope: IndexPositions) -> Array:
        match expr:
            case Number():
                return self._scalar(expr.value)
            case Index():
                return self._scalar(self._number) if expr.name == SEGMENT else self._index(expr.name, scope)
            case Length():
                row = self._program.dims[expr.dim].upto
                return self._index(row, scope) + 1 if row and row in scope else self._scalar(self._extents[expr.dim])
            case Read():
                return self._read(expr, scope)
            case Reduce():
                return self._reduce(expr, scope, contract=True)
        assert isinstance(expr, Apply)
        return self._apply(expr, [self.value(arg, scope) for arg in expr.args])

    def _apply(self, expr: Apply, values: list[Array]) -> Array:
        tests = len(values) if expr.op in ir.LOGIC else int(expr.op == "where")
        numbers = values[tests:]
        if expr.op in (*ir.INTEGER_ARITHMETIC, *ir.COMPARISONS, "where") and all(n.dtype.kind != "f" for n in numbers):
            numbers = [number.astype(np.int64, copy=False) for number in numbers]
        else:
            numbers = list(map(self._as_float, numbers))
        return np.asarray(_FUNCTIONS[expr.op](*values[:tests], *numbers))

    def _scalar(self, value: float) -> Array:
        return np.full((1,) * len(self._axes), value)

    def _index(self, name: str, scope: IndexPositions) -> Array:
        return scope[name].reshape([-1 if dim == name else 1 for dim in self._axes])

    def _subscripts(self, read: Read) -> list[tuple[Expr, str]]:
        """Each with its dimension."""
        pairs = zip(read.subscripts, self._program.tensor(read.tensor).dims, strict=True)
        return [(subscript, dim) for subscript, dim in pairs if dim != SEGMENT]

    def _inside(self, read: Read, scope: IndexPositions) -> Array:
        """Where the read, and every read in its subscripts, is inside its tensor."""
        inside = self._scalar(True)
        for each in {read, *_reads_within(read)}:
            for subscript, dim in self._subscripts(each):
                at = self.value(subscript, scope)
                if not (within := (at >= 0) & (at < self._extents[dim])).all():
                    inside = inside & within
            if each != read and (skip := self._program.tensor(each.tensor).skip) is not None:
                inside = inside & (self.value(each, scope) != skip)
        return inside

    def _read(self, read: Read, scope: IndexPositions) -> Array:
        tensor, pairs = self._program.tensor(read.tensor), self._subscripts(read)
        names = [subscript.name for subscript, _ in pairs if isinstance(subscript, Index) and subscript.name in scope]
        if len(set(names)) == len(pairs) and all(
            scope[name][-1] < self._extents[dim] for name, (_, dim) in zip(names, pairs, strict=True)
        ):
            block = self.block(read.tensor, [scope[name] for name in names])
            block = block.reshape(block.shape + (1,) * (len(self._axes) - block.ndim))
            return np.moveaxis(block, range(len(names)), [self._axes[name] for name in names])

        # NumPy gathers whole rows far faster than their elements.
        last = pairs[-1][0] if len(pairs) > 1 else None
        row = last.name if isinstance(last, Index) and last.name in scope else None
        if row and (
            scope[row][-1] >= self._extents[pairs[-1][1]]
            or any(row in self._varying([s], scope) for s, _ in pairs[:-1])
        ):
            row = None
        inside, positions, picks = self._inside(read, scope), [], []
        for subscript, dim in pairs[:-1] if row else pairs:
            at, extent = self.value(subscript, scope).astype(np.int64, copy=False), self._extents[dim]
            if extent == 0:
                return self._scalar(0 if tensor.is_integer else 0.0)
            wanted, pick = np.unique(at.clip(0, extent - 1), return_inverse=True)
            positions.append(wanted)
            picks.append(pick.reshape(at.shape))
        value: Array = self.block(read.tensor, [*positions, scope[row]] if row else positions)[tuple(picks)]
        if row:
            value = value.swapaxes(self._axes[row], -1)[..., 0]
        return value if inside.all() else np.where(inside, value, 0)

    def _reduce(self, expr: Reduce, scope: IndexPositions, contract: bool) -> Array:
        index, axis, condition = expr.index, self._axes[expr.index], self._condition(expr, scope)
        inner = {**scope, index: np.arange(self._extents[index])}
        sides = _sides(expr, condition, inner) if contract else None
        arrays = [(expr.term, condition)] if sides is None else [(sides[0], condition), (sides[1], None)]
        if halved := self._index_to_halve(arrays, index, inner):
            halves = [{**scope, halved: half} for half in np.array_split(scope[halved], 2)]
            values = [self._reduce(expr, half, contract) for half in halves]
            names = self._varying([expr.term, condition, Index(index)], inner)
            if expr.op != "softmax":
                names.discard(index)
            if isinstance(expr, Rank) and expr.rank:
                names.add(expr.rank)
            shapes = [[len(half[dim]) if dim in names else 1 for dim in self._axes] for half in halves]
            return np.concatenate(list(map(np.broadcast_to, values, shapes)), self._axes[halved])

        mask = self._scalar(True) if condition is None or not len(inner[index]) else self.value(condition, inner)
        mask = _stretch(mask, axis, len(inner[index]))
        used = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        if not len(used):
            return self._scalar(self._of_nothing(expr))
        inner[index], mask = used, _take(mask, used, axis)
        count, masked = mask.sum(axis, keepdims=True), not mask.all()

        def terms(term: Expr, neutral: float | None) -> Array:
            value = self.value(term, inner)
            exact = expr.op in ir.INTEGER_REDUCTIONS.values() or (isinstance(expr, Rank) and value.dtype.kind != "f")
            value = _stretch(value.astype(np.int64) if exact else self._as_float(value), axis, len(used))
            return np.where(mask, value, neutral) if masked and neutral is not None else value

        if isinstance(expr, Rank):
            return self._rank(expr, scope, terms(expr.term, None), mask, used)
        if expr.op == "softmax":
            return self._softmax(terms(expr.term, -np.inf), mask, used, scope[index], axis)
        if sides is None:
            fold, neutral = _FOLDS[expr.op]
            total = fold.reduce(terms(expr.term, neutral), axis, keepdims=True)
        else:
            right = terms(sides[1], None)
            if masked and not np.isfinite(right).all():
                return self._reduce(expr, scope, contract=False)  # 0 * NaN would read an excluded term.
            total = _contract(terms(sides[0], 0.0), right, axis)
        if expr.op == "mean":
            total = total / count
        return np.where(count > 0, total, self._of_nothing(expr)) if masked else total

    def _of_nothing(self, expr: Reduce) -> float:
        if expr.op in ("argtopk", "logsumexp"):
            return -1 if expr.op == "argtopk" else -np.inf
        tensors = {tensor.name: tensor for tensor in self._program.tensors}
        return 0 if ir.is_integer(expr, tensors) else 0.0

    def _rank(self, expr: Rank, scope: IndexPositions, terms: Array, mask: Array, used: Array) -> Array:
        axis = self._axes[expr.index]
        terms, mask = np.broadcast_arrays(terms, mask)
        ranks = self._index(expr.rank, scope) if expr.rank else self._scalar(0)
        order = np.take_along_axis(self._order(expr, terms, mask), ranks.clip(max=len(used) - 1), axis)
        found = ranks < mask.sum(axis, keepdims=True)
        if expr.op == "argtopk":
            return np.where(found, used[order], -1)
        return np.where(found, np.take_along_axis(terms, order, axis), 0)

    def _order(self, expr: Rank, terms: Array, mask: Array) -> Array:
        """The places along the rank's index: NaNs, then from the largest term down, then those that are excluded."""
        descending = np.where(np.isnan(terms), 0, -terms) if terms.dtype.kind == "f" else ~terms
        return np.lexsort((descending, ~np.isnan(terms), ~mask), self._axes[expr.index])

    @staticmethod
    def _softmax(terms: Array, mask: Array, used: Array, wanted: Array, axis: int) -> Array:
        maximum = terms.max(axis, keepdims=True)
        weights = terms - np.where(maximum == -np.inf, 0, maximum)
        np.exp(weights, out=weights)
        total = weights.sum(axis, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        if np.isnan(total).any():
            weights = np.where(mask, weights, 0)
        if np.array_equal(used, wanted):
            return weights
        at = np.searchsorted(used, wanted).clip(max=len(used) - 1)
        found = (used[at] == wanted).reshape([-1 if other == axis else 1 for other in range(terms.ndim)])
        return np.where(found, weights.take(at, axis), 0)

    def _condition(self, expr: Reduce, scope: IndexPositions) -> Expr | None:
        """The reduction's own condition, and the bound of an extent that depends on an index."""
        row = self._program.dims[expr.index].upto
        if row is None or row not in scope:
            return expr.condition
        bound = Apply("<=", (Index(expr.index), Index(row)))
        return bound if expr.condition is None else Apply("and", (bound, expr.condition))

    def _varying(self, terms: Iterable[Expr | None], scope: IndexPositions) -> set[str]:
        """The indices in scope that these terms may vary with."""
        names: set[str | None] = set()
        for term in filter(None, terms):
            names |= ir.free_indices(term)
            for node in ir.walk(term):
                if isinstance(node, Length | Reduce):
                    names.add(self._program.dims[node.dim if isinstance(node, Length) else node.index].upto)
        return {name for name in scope if name in names}

    def _index_to_halve(
        self, arrays: Sequence[tuple[Expr, Expr | None]], index: str, scope: IndexPositions
    ) -> str | None:
        for term, condition in arrays:
            is_input = isinstance(term, Read) and term.tensor not in self._statements
            if is_input and condition is None and all(isinstance(part, Index) for part in ir.children(term)):
                continue  # It is in memory already.
            names = self._varying([term, condition, Index(index)], scope)
            if math.prod(len(scope[name]) for name in names) > BLOCK_ELEMENTS:
                outer = [name for name in self._axes if name in names and name != index and len(scope[name]) > 1]
                if outer:
                    return max(outer, key=lambda name: len(scope[name]))
        return None


def _reads_within(expr: Expr) -> list[Read]:
    """A reduction in a subscript is a number like any other, whatever it reads."""
    parts = [] if isinstance(expr, Reduce) else ir.children(expr)
    return [read for part in parts for read in (*([part] if isinstance(part, Read) else []), *_reads_within(part))]


def _sides(expr: Reduce, condition: Expr | None, scope: IndexPositions) -> tuple[Expr, Expr] | None:
    """A summed product as the two smallest operands for BLAS. The condition goes with the first."""
    groups = [[factor] for factor in factors_of(expr.term)]
    if expr.op not in ("sum", "mean") or len(groups) < 2:
        return None

    def size(terms: Iterable[Expr | None]) -> int:
        names = frozenset[str]().union(*(ir.free_indices(term) for term in terms if term))
        return math.prod(len(scope[name]) for name in names if name in scope)

    while len(groups) > 2:
        first, second = min(
            itertools.combinations(range(len(groups)), 2), key=lambda pair: size(groups[pair[0]] + groups[pair[1]])
        )
        groups[first].extend(groups.pop(second))
    groups.sort(key=lambda group: size([*group, condition]) - size(group))
    left, right = (functools.reduce(lambda a, b: Apply("*", (a, b)), group) for group in groups)
    return left, right


def factors_of(expr: Expr) -> list[Expr]:
    match expr:
        case Apply(op="*"):
            return [factor for arg in expr.args for factor in factors_of(arg)]
        case Apply(op="/", args=(Apply(op="*") as product, divisor)):
            return [*factors_of(product), Apply("/", (Number(1.0), divisor))]
    return [expr]


def _contract(left: Array, right: Array, summed: int) -> Array:
    """`(left * right).sum(summed, keepdims=True)`, as a batch of matrix products."""
    others = [axis for axis in range(left.ndim) if axis != summed]
    shared = [axis for axis in others if left.shape[axis] == right.shape[axis]]
    rows = [axis for axis in others if left.shape[axis] > right.shape[axis]]
    columns = [axis for axis in others if left.shape[axis] < right.shape[axis]]
    batch, depth = math.prod(left.shape[axis] for axis in shared), left.shape[summed]
    a = left.transpose([*shared, *rows, summed, *columns]).reshape(batch, -1, depth)
    b = right.transpose([*shared, summed, *columns, *rows]).reshape(batch, depth, -1)
    order = [*shared, *rows, *columns]
    product = np.matmul(a, b).reshape([*(max(left.shape[axis], right.shape[axis]) for axis in order), 1])
    result: Array = product.transpose(np.argsort([*order, summed]))
    return result


def _take(array: Array, positions: Array, axis: int) -> Array:
    """A view, where the sorted positions have no gaps."""
    if len(positions) and positions[-1] - positions[0] + 1 == len(positions):
        return array[(slice(None),) * axis + (slice(positions[0], positions[-1] + 1),)]
    return array.take(positions, axis)


def _stretch(array: Array, axis: int, size: int) -> Array:
    return np.broadcast_to(array, (*array.shape[:axis], size, *array.shape[axis + 1 :]))
