"""The ragged expression IR. A program describes one segment of a batch and runs on each.

Rules that every back end and the reference keep:

- A reduction over nothing gives 0, and so does a softmax row with no terms or with only `-inf`. A place among
  nothing is -1, and `logsumexp` of nothing is `-inf`.
- A rank counts a NaN as the largest, and of equal terms takes the first.
- Integers are int64, and wrap round. A division of integers by 0 gives 0.
- A term that a condition excludes is never read. Softmax gives 0 in its place.
- A read whose subscript falls outside the tensor gives 0. So does one whose subscript comes from such a read,
  or from a skipped index. A scatter to such a place is dropped.
- A mean that is subtracted is exact if its terms are equal. `tanh` and `erf` never pass 1, and `exp(0)` is 1.
- `maximum`, `minimum`, `max` and `min` pass a NaN on. `//` and `%` round down, as in Python. `/` is true division.
- A reduction's index hides an outer index of the same name.
- A result is rounded to its type only as it is stored. A later statement that reads it sees it unrounded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

SEGMENT = "b"
"""The index of the segment. It is always in scope, and is not among a program's `dims`."""

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
LOGIC = ("and", "or", "not")
FUNCTIONS = {
    "exp": 1, "log": 1, "sqrt": 1, "tanh": 1, "erf": 1, "abs": 1, "maximum": 2, "minimum": 2, "where": 3, "sin": 1,
    "cos": 1, "floor": 1, "pow": 2, "sigmoid": 1, "silu": 1, "gelu": 1, "int": 1,
}  # fmt: skip
REDUCTIONS = ("sum", "max", "min", "mean", "softmax", "logsumexp")
INTEGER_REDUCTIONS = {"sum": "int_sum", "max": "int_max", "min": "int_min"}
"""What a reduction is called where it is exact in int64."""
RANKS = ("argmax", "argmin", "topk", "argtopk")
INTEGER_ARITHMETIC = ("+", "-", "*", "//", "%", "neg", "abs", "maximum", "minimum")
LARGEST_WHOLE = 2**62
"""`int` gives at most this, and at least its negative. So it does for a NaN."""

FLOAT_TYPES = ("float32", "float16", "bfloat16")
TOLERANCES = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 2e-2, "int8": 6e-2}

TensorLayout = Literal["packed", "flat", "per_segment", "shared"]


@dataclass(frozen=True)
class Dim:
    """A dimension, and the index that runs over it. One of `size`, `offsets` and `typical` is set."""

    name: str
    size: int | None = None
    offsets: str | None = None
    """The offsets argument that gives this dimension's length in each segment."""
    typical: int | None = None
    """The size is known only at the call, from an input's shape, and is about this."""
    upto: str | None = None
    """An index, over the same offsets, that this one does not pass: its extent is that index plus 1.

    A tensor with both dimensions is a lower triangle, stored packed by rows.
    """
    block: int | None = None
    """A rewrite has cut the segment into blocks of this length. The index counts them, unless `within` is set."""
    within: str | None = None
    """The index that counts the blocks. This one runs over the places in a block. The last block is short."""

    @property
    def ragged(self) -> bool:
        return self.offsets is not None

    @property
    def counts_blocks(self) -> bool:
        return self.block is not None and self.within is None

    @property
    def unbounded(self) -> bool:
        """Whether its extent grows with the segment's length."""
        return self.ragged and self.within is None


@dataclass(frozen=True)
class Tensor:
    """An input, an intermediate or a result. One with no dimensions is a scalar."""

    name: str
    dims: tuple[str, ...]
    dtype: str = "float32"
    index_into: str | None = None
    """The dimension that its values index, for integers that are promised to stay inside one."""
    skip: int | None = None
    """An index that is allowed besides."""
    pages: tuple[str, int] | None = None
    """For a table of pages: a ragged dimension, and the places in a page. Only used entries are promised."""
    bits: int | None = None
    """For int8 that is promised to fit in fewer."""
    batch_wide: bool = False
    """It is computed once, from all the segments."""

    @property
    def is_integer(self) -> bool:
        return self.dtype not in FLOAT_TYPES


@dataclass(frozen=True)
class Number:
    value: int | float

    def __eq__(self, other: object) -> bool:
        # 2 can be a subscript and 2.0 cannot, so they differ.
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(frozen=True)
class Index:
    name: str


@dataclass(frozen=True)
class Length:
    dim: str


class _Compound:
    # Before Python 3.12 each cached property has a lock. With one for reads and one for applications, which nest both
    # ways round, two threads could wait for each other.
    @functools.cached_property
    def indices(self) -> frozenset[str]:
        assert isinstance(self, Read | Apply)
        return frozenset[str]().union(*map(free_indices, self.subscripts if isinstance(self, Read) else self.args))


@dataclass(frozen=True)
class Read(_Compound):
    tensor: str
    subscripts: tuple[Expr, ...]


@dataclass(frozen=True)
class Apply(_Compound):
    op: str
    """One of `+ - * / // %`, `neg`, COMPARISONS, LOGIC or FUNCTIONS. As a number, a comparison is 0 or 1."""
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Reduce:
    op: str
    """One of REDUCTIONS. Softmax keeps its index, which is then in scope outside it too."""
    index: str
    term: Expr
    condition: Expr | None = None


@dataclass(frozen=True)
class Rank(Reduce):
    """`topk` is a term of the given rank, the largest first, and `argtopk` is its place."""

    rank: str | None = None
    """The index that gives the rank, and is in scope outside. With none, the rank is 0."""


@dataclass(frozen=True)
class Scatter:
    """A whole statement's value. For each value of `indices`, in order, the term goes to the target's `subscripts`."""

    subscripts: tuple[Expr, ...]
    term: Expr
    indices: tuple[str, ...]
    adds: bool
    """Whether it is added to a target that starts at 0. Otherwise it replaces what the caller's array holds there."""


Expr = Number | Index | Length | Read | Apply | Reduce | Scatter


@dataclass(frozen=True)
class Statement:
    """`target[target.dims] = value`: the target's dimensions are the indices in scope."""

    target: Tensor
    value: Expr


@dataclass(frozen=True)
class Program:
    dims: Mapping[str, Dim]
    inputs: tuple[Tensor, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    """The names of the results, in the order that a call returns them."""
    segments: int | None = None
    """The batch size, if only one is allowed."""
    precision: str = "float32"
    """The cheapest arithmetic that a contraction may use."""
    one_matrix: bool = False
    """The one segment is a square matrix. A call needs no offsets, since the first input's size says them."""
    returns_tuple: bool = False
    """Even of one result."""

    def tolerance_of(self, result: Tensor) -> float:
        """The largest error allowed, as a share of the largest magnitude in the exact result."""
        return 0.0 if result.is_integer else max(TOLERANCES[result.dtype], TOLERANCES[self.precision])

    @property
    def tolerance(self) -> float:
        """The loosest of the results' tolerances."""
        return max(TOLERANCES[self.precision], *map(self.tolerance_of, self.results))

    @property
    def offsets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim.offsets for dim in self.dims.values() if dim.offsets))

    @property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(map(self.tensor, self.outputs))

    @property
    def result(self) -> Tensor:
        """The only result. Code that can take several reads `results`."""
        (only,) = self.results
        return only

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The tensors that live in the caller's memory."""
        return (*self.inputs, *self.results)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *(statement.target for statement in self.statements))

    @property
    def named_sizes(self) -> tuple[str, ...]:
        """The sizes that no input's shape gives, so that a call takes them by name."""
        shaped = {name for tensor in self.inputs if self.layout(tensor) != "flat" for name in tensor.dims}
        return tuple(name for name, dim in self.dims.items() if dim.typical and name not in shaped)

    def is_updated(self, result: Tensor) -> bool:
        """Whether a call writes only some places of this result, and leaves the rest of the caller's array."""
        value = next(each.value for each in self.statements if each.target.name == result.name)
        return isinstance(value, Scatter) and not value.adds

    def nodes(self) -> Iterator[Expr]:
        return (node for statement in self.statements for node in walk(statement.value))

    def tensor(self, name: str) -> Tensor:
        return next(tensor for tensor in self.tensors if tensor.name == name)

    def is_constant(self, name: str) -> bool:
        """Whether this input is a weight: no batch changes its shape."""
        tensor = next((tensor for tensor in self.inputs if tensor.name == name), None)
        if tensor is None or tensor.index_into:
            return False
        return all(self.segments if dim == SEGMENT else self.dims[dim].size for dim in tensor.dims)

    def layout(self, tensor: Tensor) -> TensorLayout:
        """How an input or output is stored.

        packed       [T, ...]: the only ragged dimension is the first
        flat         one axis: segment after segment, each row-major
        per_segment  [B, ...]: it starts with `b` and is not ragged
        shared       the same for every segment
        """
        ragged = [name != SEGMENT and self.dims[name].ragged for name in tensor.dims]
        if any(ragged):
            return "flat" if any(ragged[1:]) else "packed"
        return "per_segment" if tensor.dims[:1] == (SEGMENT,) else "shared"


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Read():
            return expr.subscripts
        case Apply():
            return expr.args
        case Reduce():
            return (expr.term,) if expr.condition is None else (expr.term, expr.condition)
        case Scatter():
            return (*expr.subscripts, expr.term)
    return ()


def with_children(expr: Expr, new: tuple[Expr, ...]) -> Expr:
    match expr:
        case Read():
            return replace(expr, subscripts=new)
        case Apply():
            return replace(expr, args=new)
        case Reduce():
            return replace(expr, term=new[0], condition=new[1] if len(new) > 1 else None)
        case Scatter():
            return replace(expr, subscripts=new[:-1], term=new[-1])
    return expr


def walk(expr: Expr) -> Iterator[Expr]:
    waiting = [expr]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(children(node))


def free_indices(expr: Expr) -> frozenset[str]:
    if isinstance(expr, Index):
        return frozenset({expr.name})
    if isinstance(expr, Read | Apply):
        return expr.indices
    inner = frozenset[str]().union(*map(free_indices, children(expr)))
    if isinstance(expr, Scatter):
        return inner - set(expr.indices)
    if isinstance(expr, Rank) and expr.rank:
        return inner - {expr.index} | {expr.rank}
    if isinstance(expr, Reduce):
        return inner | {expr.index} if expr.op == "softmax" else inner - {expr.index}
    return inner


def is_integer(expr: Expr, tensors: Mapping[str, Tensor]) -> bool:
    """Whether this is an integer, which is exact and can be a subscript. A comparison is one, as 0 or 1."""
    match expr:
        case Number():
            return isinstance(expr.value, int)
        case Index() | Length():
            return True
        case Read():
            return tensors[expr.tensor].is_integer
        case Apply(op="where"):
            return all(is_integer(arg, tensors) for arg in expr.args[1:])
        case Apply(op=op) if op in INTEGER_ARITHMETIC:
            return all(is_integer(arg, tensors) for arg in expr.args)
        case Apply():
            return expr.op == "int" or is_condition(expr)
        case Rank():
            return expr.op == "argtopk" or is_integer(expr.term, tensors)
        case Reduce():
            return expr.op in INTEGER_REDUCTIONS.values()
    return False


def is_wide(expr: Expr, tensors: Mapping[str, Tensor]) -> bool:
    """Whether this integer is made from numbers in memory that float32 may not hold, such as timestamps."""
    if isinstance(expr, Read):
        return tensors[expr.tensor].dtype in ("int32", "int64")
    if not isinstance(expr, Apply) or is_condition(expr):
        return False
    return expr.op == "int" or any(is_wide(arg, tensors) for arg in expr.args)


def is_gather(subscript: Expr) -> bool:
    """Whether it comes from memory, as a looked-up row's does."""
    return any(isinstance(node, Read) for node in walk(subscript))


def is_condition(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in COMPARISONS + LOGIC


def show(expr: Expr) -> str:
    """The expression in the syntax that the parser reads."""
    match expr:
        case Number():
            return repr(expr.value)
        case Index():
            return expr.name
        case Length():
            return f"len({expr.dim})"
        case Read():
            return f"{expr.tensor}[{','.join(map(show, expr.subscripts))}]" if expr.subscripts else expr.tensor
        case Rank():
            parts = [show(expr.term), *filter(None, [expr.rank]), *map(show, children(expr)[1:])]
            return f"{expr.op if expr.rank else 'argmax'}({expr.index}, {', '.join(parts)})"
        case Reduce():
            return f"{expr.op.removeprefix('int_')}({expr.index}, {', '.join(map(show, children(expr)))})"
        case Scatter():
            return f"[{','.join(map(show, expr.subscripts))}] {'+=' if expr.adds else '='} {show(expr.term)}"
    if expr.op in FUNCTIONS or expr.op.startswith("@"):  # The compiler's own functions.
        return f"{expr.op.removeprefix('@')}({', '.join(map(show, expr.args))})"
    args = [f"({show(a)})" if isinstance(a, Apply) and a.op not in FUNCTIONS else show(a) for a in expr.args]
    if len(args) == 1:
        return ("-" if expr.op == "neg" else "not ") + args[0]
    return f" {expr.op} ".join(args)
