"""Recognising an expression by its structure.

These do not matter: names, sizes, the order of a product's factors, where its constants stand, and how the whole is cut
into statements.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ragtune.operators import Expression, Operator
from tuner.ops import ir, program_of
from tuner.ops.ir import SEGMENT, Apply, Expr, Index, Length, Number, Program, Rank, Read, Reduce, Scatter

SIZE = 1
"""In a pattern's `dims`: any fixed size."""
TABLE = {"typical": 1}
"""Any size that is not ragged."""

_Part = TypeVar("_Part")
_MOST_FACTORS = 6
_MIRRORED = {">": "<", ">=": "<="}


@dataclass(frozen=True)
class Pattern:
    """An expression in which a scalar input stands for a constant factor, and `len(d)` for a fixed size."""

    dims: Mapping[str, object]
    inputs: Mapping[str, object]
    compute: Sequence[str]
    variant: str = ""
    """It tells the family which of its patterns was found."""
    condition: Callable[[Match], bool] = lambda found: True
    builtin: Callable[[Match], Operator] | None = None
    """The built-in operator that it spells out."""
    outputs: Sequence[str] | None = None

    @functools.cached_property
    def program(self) -> Program:
        fields = {"kind": "expression", "dims": self.dims, "inputs": self.inputs, "compute": self.compute}
        return program_of(Expression.model_validate({**fields, "outputs": self.outputs}))


@dataclass(frozen=True)
class Match:
    """What each of a pattern's names stands for."""

    pattern: Pattern
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The expression's own name for each tensor and offsets argument."""
    numbers: Mapping[str, float] = field(default_factory=dict)
    """Each size and constant factor."""

    def size(self, dim: str) -> int:
        """A dimension that this variant lacks has size 1."""
        return int(self.numbers.get(dim, 1))


def match(pattern: Pattern, program: Program) -> Match | None:
    if len(program.outputs) != len(pattern.program.outputs):
        return None
    needed = {*program.offsets, *(tensor.name for tensor in program.inputs)}
    found = _each(
        _Matcher(pattern.program, program).results, pattern.program.results, program.results, {}, Match(pattern)
    )
    return next((each for each in found if needed <= set(each.arguments.values()) and pattern.condition(each)), None)


class _Matcher:
    """Each method yields every way to extend `found`. A scope maps the expression's indices to the pattern's."""

    def __init__(self, pattern: Program, program: Program) -> None:
        self._pattern, self._program = pattern, program
        self._wanted, self._given = _normal_forms(pattern, keeps_sizes=True), _normal_forms(program, keeps_sizes=False)

    def results(self, wanted: ir.Tensor, given: ir.Tensor, scope: Mapping[str, str], found: Match) -> Iterator[Match]:
        return self.definitions(wanted, given, found)

    def definitions(self, wanted: ir.Tensor, given: ir.Tensor, found: Match) -> Iterator[Match]:
        if len(wanted.dims) != len(given.dims) or wanted.is_integer != given.is_integer:
            return
        if (wanted.name in self._wanted) != (given.name in self._given):
            return
        if (bool(wanted.index_into), wanted.skip, wanted.pages) != (bool(given.index_into), given.skip, given.pages):
            return
        pairs = list(zip(wanted.dims, given.dims, strict=True))
        if wanted.index_into and given.index_into:
            pairs.append((wanted.index_into, given.index_into))
        bound = _with_argument(found, wanted.name, given.name)
        bound = bound and self._extents(pairs, bound)
        if bound and wanted.name in self._wanted:
            scope = {SEGMENT: SEGMENT, **dict(zip(given.dims, wanted.dims, strict=True))}
            yield from self._terms(self._wanted[wanted.name], self._given[given.name], scope, bound)
        elif bound:
            yield bound

    def _extents(self, pairs: Iterable[tuple[str, str]], found: Match) -> Match | None:
        bound: Match | None = found
        for pair in pairs:
            bound = bound and self._extent(*pair, bound)
        return bound

    def _extent(self, wanted: str, given: str, found: Match) -> Match | None:
        if SEGMENT in (wanted, given):
            return found if wanted == given else None
        ours, theirs = self._pattern.dims[wanted], self._program.dims[given]
        if ours.offsets and theirs.offsets:
            return _with_argument(found, ours.offsets, theirs.offsets)
        if ours.ragged or theirs.ragged or (theirs.typical and not ours.typical):
            return None
        return _with_number(found, wanted, theirs.size or theirs.typical or 0)

    def _terms(self, wanted: Expr, given: Expr, scope: Mapping[str, str], found: Match) -> Iterator[Match]:
        (expected, ours), (constant, theirs) = _factors(wanted), _factors(given)
        if name := next(filter(None, map(_placeholder, ours)), None):
            bound = _with_number(found, name, constant / expected)
            ours = [factor for factor in ours if not _placeholder(factor)]
        else:
            bound = found if constant == expected else None
        if bound and len(ours) == len(theirs) <= _MOST_FACTORS:
            for order in itertools.permutations(theirs):
                yield from _each(self._factor, ours, order, scope, bound)

    def _factor(self, wanted: Expr, given: Expr, scope: Mapping[str, str], found: Match) -> Iterator[Match]:
        match wanted, given:
            case Index(), Index() if scope.get(given.name) == wanted.name:
                yield found
            case Read(), Read():
                tensors = self._pattern.tensor(wanted.tensor), self._program.tensor(given.tensor)
                for bound in self.definitions(*tensors, found):
                    yield from _each(self._terms, wanted.subscripts, given.subscripts, scope, bound)
            case Apply(), Apply() if wanted.op == given.op:
                for order in (
                    [given.args, given.args[::-1]] if given.op in ("+", "maximum", "minimum") else [given.args]
                ):
                    yield from _each(self._terms, wanted.args, order, scope, found)
            case Scatter(), Scatter() if wanted.adds == given.adds and len(wanted.indices) == len(given.indices):
                inner = {SEGMENT: SEGMENT, **dict(zip(given.indices, wanted.indices, strict=True))}
                if sized := self._extents(zip(wanted.indices, given.indices, strict=True), found):
                    yield from _each(self._terms, ir.children(wanted), ir.children(given), inner, sized)
            case Rank(), Rank() if wanted.rank != (given.rank and scope.get(given.rank, "")):
                return
            case Reduce(), Reduce() if wanted.op == given.op:
                keeps_another_index = given.op == "softmax" and scope.get(given.index) != wanted.index
                if not keeps_another_index and (sized := self._extent(wanted.index, given.index, found)):
                    inner = {theirs: ours for theirs, ours in scope.items() if ours != wanted.index}
                    inner[given.index] = wanted.index
                    yield from _each(self._terms, ir.children(wanted), ir.children(given), inner, sized)


def _each(
    matches: Callable[[_Part, _Part, Mapping[str, str], Match], Iterator[Match]],
    wanted: Sequence[_Part],
    given: Sequence[_Part],
    scope: Mapping[str, str],
    found: Match,
) -> Iterator[Match]:
    if wanted and given:
        for bound in matches(wanted[0], given[0], scope, found):
            yield from _each(matches, wanted[1:], given[1:], scope, bound)
    elif not wanted and not given:
        yield found


def _with_argument(found: Match, name: str, theirs: str) -> Match | None:
    agrees = found.arguments.get(name, theirs) == theirs
    return replace(found, arguments={**found.arguments, name: theirs}) if agrees else None


def _with_number(found: Match, name: str, value: float) -> Match | None:
    agrees = found.numbers.get(name, value) == value
    return replace(found, numbers={**found.numbers, name: value}) if agrees else None


def _placeholder(factor: Expr) -> str | None:
    if isinstance(factor, Length):
        return factor.dim
    return factor.tensor if isinstance(factor, Read) and not factor.subscripts else None


def _normal_forms(program: Program, keeps_sizes: bool) -> dict[str, Expr]:
    """Each statement's value, with the intermediates that it reads at their own indices written out."""
    forms: dict[str, Expr] = {}

    def normal(expr: Expr) -> Expr:
        if isinstance(expr, Length) and not keeps_sizes and (size := program.dims[expr.dim].size):
            return Number(size)
        if isinstance(expr, Read) and expr.tensor in forms:
            own_indices = tuple(map(Index, program.tensor(expr.tensor).dims))
            if expr.subscripts == own_indices:
                return forms[expr.tensor]
        return _simplified(ir.with_children(expr, tuple(map(normal, ir.children(expr)))))

    for statement in program.statements:
        forms[statement.target.name] = normal(statement.value)
    return forms


def _simplified(expr: Expr) -> Expr:
    """A product becomes one constant and a flat list of factors, and a sum's constant moves out of it."""
    match expr:
        case Apply(op="sqrt", args=(Number(value),)) if value >= 0:
            return Number(math.sqrt(value))
        case Apply(op=">" | ">="):
            return Apply(_MIRRORED[expr.op], expr.args[::-1])
        case Apply(op="neg"):
            return _product(Number(-1), *expr.args)
        case Apply(op="*"):
            return _product(*expr.args)
        case Apply(op="/", args=(dividend, Number(value))) if value:
            return _product(dividend, Number(1 / value))
        case Apply(op="/", args=(dividend, divisor)):
            return _product(dividend, Apply("reciprocal", (divisor,)))
        case Reduce(op="sum"):
            constant, factors = _factors(expr.term)
            return _product(Number(constant), replace(expr, term=_product(*factors)))
    return expr


def _product(*terms: Expr) -> Expr:
    parts = list(map(_factors, terms))
    constant = Number(math.prod(float(constant) for constant, _ in parts))
    factors = [factor for _, factors in parts for factor in factors]
    if len(factors) > _MOST_FACTORS:  # No pattern has so many, and repeated squaring would fill the memory.
        return Apply("long product", ())
    return Apply("*", (constant, *factors)) if factors else constant


def _factors(expr: Expr) -> tuple[float, list[Expr]]:
    match expr:
        case Number():
            return expr.value, []
        case Apply(op="*", args=(Number(constant), *factors)):
            return constant, factors
    return 1, [expr]
