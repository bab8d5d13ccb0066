"""A stage computes one tensor. Each kind of stage has one emitter in a back end."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tuner.lowering.algebra import is_product, reads
from tuner.lowering.band import Window, window_of
from tuner.lowering.definitions import Route, Symbols
from tuner.ops.ir import Apply, Expr, Rank, Read, Reduce, Scatter, Statement, Tensor, children, free_indices

LOWEST_FLOAT = -float.fromhex("0x1.fffffep127")
"""Exactly float32's lowest, which is the usual mask."""
TOTAL = Read("@total", ())
"""In a stage's `value` or `score`: what the reduction just gave."""


PRODUCT = Read("@product", ())
"""In a contraction's `fold`: what the product just gave."""
UNLESS = "@unless"
"""UNLESS(test, value, reduction) is the value where the test holds. Elsewhere, and only there, the reduction is run."""
SORT = "@sort"
"""SORT(key) defines a route's `rows`, and with them its other tensors."""


@dataclass(frozen=True)
class Scan(Reduce):
    """A reduction under a window, computed in one pass: each row's result is built on the row before."""

    @property
    def window(self) -> Window:
        window = self.condition and window_of(self.condition, self.index)
        assert window
        return window


def is_all_or_nothing(reduction: Reduce) -> bool:
    """Whether this is a sum whose condition is the same at every step."""
    condition = reduction.condition
    return reduction.op == "sum" and condition is not None and reduction.index not in free_indices(condition)


def scales_its_terms(reduction: Reduce) -> bool:
    """A mean's terms are scaled down by a power of two as they are added, so that their sum cannot overflow.

    A fused multiply-add makes that free. A product needs its own, so is not scaled.
    """
    return reduction.op == "mean" and not is_product(reduction.term)


@dataclass(frozen=True)
class Operand:
    """One side of a matrix product: `term`, as a matrix over `index` and `depth`."""

    term: Expr
    index: str
    depth: str


@dataclass(frozen=True)
class _Stage:
    target: Tensor
    value: Expr
    """What is stored: a pointwise term, which may use TOTAL."""

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def reduced(self) -> tuple[str, ...]:
        return ()

    @property
    def indices(self) -> tuple[str, ...]:
        """All that it loops over."""
        return (*self.target.dims, *self.reduced)

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.target,)

    @functools.cached_property
    def reads(self) -> list[Read]:
        return [read for read in reads(*self.terms) if read not in (TOTAL, PRODUCT)]


@dataclass(frozen=True)
class Loops(_Stage):
    """Plain loops, around at most one reduction."""

    reduction: Reduce | None = None

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.value, *(children(self.reduction) if self.reduction else ()))

    @property
    def reduced(self) -> tuple[str, ...]:
        return (self.reduction.index,) if self.reduction else ()


@dataclass(frozen=True)
class Contraction(_Stage):
    """TOTAL = sum(depth, rows * columns, condition). The condition does not use the columns' index."""

    rows: Operand
    columns: Operand
    condition: Expr | None
    fold: Reduce | None = None
    """A reduction of the tiles over their rows or columns. Its term reads the sum as PRODUCT, and it gives TOTAL."""

    @property
    def terms(self) -> tuple[Expr, ...]:
        optional = self.condition, self.fold and self.fold.term
        return (self.value, self.rows.term, self.columns.term, *filter(None, optional))

    @property
    def reduced(self) -> tuple[str, ...]:
        return (self.fold.index, self.rows.depth) if self.fold else (self.rows.depth,)


@dataclass(frozen=True)
class SoftmaxContraction(_Stage):
    """A softmax between two contractions, computed online so that its rows are never stored whole.

    score = score(TOTAL = sum(depth, queries * keys))
    TOTAL = sum(key, softmax(key, score, condition) * values, condition)
    """

    queries: Operand
    keys: Operand
    values: Operand
    score: Expr
    condition: Expr | None
    normalised: bool = True
    """Without this there is no softmax, and the scores themselves weigh the values."""
    log_total: Tensor | None = None
    """Where the logarithm of each row's denominator is stored. It has the target's dimensions, but for the values'."""

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return (self.target, self.log_total) if self.log_total else (self.target,)

    @property
    def terms(self) -> tuple[Expr, ...]:
        operands = (self.queries.term, self.keys.term, self.values.term)
        return (self.value, *operands, self.score, *filter(None, [self.condition]))

    @property
    def reduced(self) -> tuple[str, ...]:
        return (self.keys.index, self.keys.depth)


@dataclass(frozen=True)
class Selection(_Stage):
    """The places of the largest terms, in order. The rank's index, if it has one, is the target's last."""

    rank: Rank

    @property
    def terms(self) -> tuple[Expr, ...]:
        return children(self.rank)

    @property
    def reduced(self) -> tuple[str, ...]:
        return (self.rank.index,)

    @property
    def indices(self) -> tuple[str, ...]:
        return (*(name for name in self.target.dims if name != self.rank.rank), self.rank.index)


@dataclass(frozen=True)
class Scattering(_Stage):
    """Its value is the scatter's term."""

    scatter: Scatter

    @property
    def terms(self) -> tuple[Expr, ...]:
        return children(self.scatter)

    @property
    def indices(self) -> tuple[str, ...]:
        return self.scatter.indices

    @property
    def element(self) -> Read:
        """Where a term goes."""
        return Read(self.target.name, self.scatter.subscripts)


@dataclass(frozen=True)
class Sort(_Stage):
    """A stable sort of the whole batch's rows. Its value is the key."""

    route: Route

    @property
    def targets(self) -> tuple[Tensor, ...]:
        return self.route.tensors


Stage = Loops | Contraction | SoftmaxContraction | Selection | Scattering | Sort


def is_sort(value: Expr) -> bool:
    return isinstance(value, Apply) and value.op == SORT


def as_stage(definition: Statement, symbols: Symbols) -> Stage:
    target, value = definition.target, definition.value
    if isinstance(value, Rank):
        return Selection(target, TOTAL, value)
    if isinstance(value, Scatter):
        return Scattering(target, value.term, value)
    if is_sort(value):
        route = next(each for each in symbols.routes.values() if each.rows == target)
        return Sort(target, route.key, route)
    return as_loops(definition)


def as_loops(definition: Statement) -> Loops:
    if isinstance(definition.value, Reduce):
        return Loops(definition.target, TOTAL, definition.value)
    return Loops(definition.target, definition.value)
