"""What a rewrite is, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tuner.lowering.algebra import constant_of, extent_of, join, make
from tuner.lowering.band import window_of
from tuner.lowering.definitions import Symbols, read_of, rebind
from tuner.lowering.structure import Structure
from tuner.ops.ir import Expr, Index, Length, Number, Read, Reduce, Statement, free_indices

LONG = 1 << 16


@dataclass(frozen=True)
class Algorithm:
    """Which rewrites apply. Each rule reads the field of its own name, and is off if that is false or 0."""

    route: bool = False
    hoist: bool = False
    reorder: bool = False
    expand: bool = False
    scan: bool = False
    unroll_sums: int = 0
    share_rows: bool = False
    split_block: int = 0
    chunk: int = 64
    """The rows in a chunk of a reordered causal product."""
    length: int = LONG
    """The length for which the order of products is chosen."""


@dataclass
class Site:
    """The definition of a reduction that a rule looks at, and the new definitions that it puts before it."""

    definition: Statement
    definitions: list[Statement]
    symbols: Symbols
    algorithm: Algorithm
    structure: Structure
    added: list[Statement] = field(default_factory=list)
    log_totals: list[tuple[Read, Expr]] = field(default_factory=list)
    """A read of each softmax that the rule replaces, and what the logarithm of its denominator now is."""

    @property
    def dims(self) -> tuple[str, ...]:
        return self.definition.target.dims

    @property
    def reduction(self) -> Reduce:
        assert isinstance(self.definition.value, Reduce)
        return self.definition.value

    @property
    def last_index(self) -> str:
        """Of the reduction that was defined last."""
        assert isinstance(self.added[-1].value, Reduce)
        return self.added[-1].value.index

    def define(self, order: Iterable[str], value: Expr, like: str | None = None) -> Read:
        """A new tensor, with those of these indices that the value uses."""
        used = free_indices(value)
        used |= {counter for name in used if name in self.symbols.dims and (counter := self.symbols.dims[name].within)}
        if isinstance(value, Reduce) and (counter := self.symbols.dims[value.index].within):
            used |= {counter}
        if isinstance(value, Reduce) and value.op != "softmax":
            value = rebind(value, self.symbols)
        dims = tuple(name for name in dict.fromkeys(order) if name in used)
        self.added.append(Statement(self.symbols.fresh_tensor(like or self.definition.target.name, dims), value))
        return read_of(self.added[-1].target)

    def tests_for_terms(self, reduction: Reduce) -> list[Expr] | None:
        """Conditions that all hold exactly where the reduction has a term. None if they are not known."""
        dims, length = self.symbols.dims, Length(reduction.index)
        dim = dims[reduction.index]
        certain = dim.size or (dim.offsets and any(dims[name].offsets == dim.offsets for name in self.dims))
        tests = [] if certain else [make(">", length, 0)]
        if reduction.condition is None:
            return tests
        if not (window := window_of(reduction.condition, reduction.index)):
            return None
        first, last = (constant_of(edge) if edge else None for edge in (window.first, window.last))
        same_extent = extent_of(dim) == extent_of(dims[window.row]) if window.row in dims else False
        if window.last and (last is None or last < 0):
            tests.append(make(">=", make("+", Index(window.row), window.last), 0))
        if window.first and (first is None or first > 0 or not same_extent):
            tests.append(make("<", make("+", Index(window.row), window.first), length))
        if window.first and window.last and (window.width or 0) < 1:
            tests.append(make("<=", window.first, window.last))
        return tests


def or_zero(tests: list[Expr], value: Expr) -> Expr:
    """A reduction over nothing is 0, even if what was moved out of it is not finite."""
    return make("where", join("and", tests), value, Number(0.0)) if tests else value


@dataclass(frozen=True)
class Rule:
    name: str
    """Its field of `Algorithm`, and its knob."""
    summary: str
    apply: Callable[[Site], Expr | None]
    """The definition's new value, or None, with nothing added, where the rule does not apply."""
    splits_sums: bool = False
    """It takes a term's sums apart in floats, which would lose the difference of two large integers."""
