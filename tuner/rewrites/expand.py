"""Expanding a polynomial in a sum, so that the part which has both a row and a column is a matrix product.

    sum(d, (x[i,d] - y[j,d]) ** 2)    becomes    sum(d, u ** 2) + sum(d, w ** 2) - 2 * sum(d, u * w)

The three sums cancel where points are closer to each other than to the origin. So the origin moves to the first
column, with `u = x - y[0]` and `w = y - y[0]`, and an element that still cancels is computed again as it was written.
That also holds for one that is not finite, so a NaN reaches only the elements that it did before.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from tuner.lowering.algebra import join, make, substitute
from tuner.lowering.definitions import rebind
from tuner.lowering.products import contractions
from tuner.lowering.stages import UNLESS, as_loops
from tuner.ops.ir import Apply, Expr, Number, Read, Reduce, free_indices
from tuner.rewrites.rule import Rule, Site

_SHALLOWEST = 5
"""A shorter sum takes fewer operations as it is written."""
_NARROWEST = 4
_MOST_PRODUCTS = 3
_MOST_CANCELLATION = 32
"""An element is kept if its parts are at most this many times as large. That loses 5 of float32's 24 bits."""


@dataclass
class _Polynomial:
    """row + column + the sum of count * r * c over the products. No row term has the column's index, and so on."""

    row: Expr | None = None
    column: Expr | None = None
    products: Counter[tuple[Expr, Expr]] = field(default_factory=Counter)

    @property
    def monomials(self) -> list[tuple[Expr | None, Expr | None]]:
        sides = [(self.row, None)] if self.row else [], [(None, self.column)] if self.column else []
        return [*sides[0], *sides[1], *self.products.elements()]


@dataclass(frozen=True)
class _Expander:
    row: str
    column: str

    def expand(self, term: Expr) -> _Polynomial | None:
        used = free_indices(term)
        if self.column not in used:
            return _Polynomial(row=term)
        if self.row not in used:
            return _Polynomial(column=term)
        match term:
            case Apply(op="neg", args=(inner,)):
                return self.expand(make("*", Number(-1.0), inner))
            case Apply(op="-", args=(left, right)):
                return self.expand(make("+", left, make("neg", right)))
            case Apply(op="/", args=(left, right)) if not {self.row, self.column} <= free_indices(right):
                return self.expand(make("*", left, make("/", Number(1.0), right)))
            case Apply(op="+" | "*", args=(left, right)) if (a := self.expand(left)) and (b := self.expand(right)):
                if term.op == "+":
                    return self._centred(self._gathered(a.monomials + b.monomials), a, b)
                pairs = itertools.product(a.monomials, b.monomials)
                return self._gathered([(_times(x[0], y[0]), _times(x[1], y[1])) for x, y in pairs])
        return None

    def _gathered(self, monomials: list[tuple[Expr | None, Expr | None]]) -> _Polynomial | None:
        rows, columns, products = list[Expr](), list[Expr](), Counter[tuple[Expr, Expr]]()
        for row, column in monomials:
            if row and column and self.row in free_indices(row):
                products[row, column] += 1
            elif term := _times(row, column):
                (columns if column else rows).append(term)
        if products.total() > 2 * _MOST_PRODUCTS:
            return None
        return _Polynomial(join("+", rows) if rows else None, join("+", columns) if columns else None, products)

    def _centred(self, total: _Polynomial | None, *addends: _Polynomial) -> _Polynomial | None:
        """Where a row's term first meets a column's, each gives up or takes the first column's."""
        meet = all(len(each.monomials) == 1 and not each.products for each in addends)
        if total and total.row and total.column and meet:
            pivot = substitute(total.column, {self.column: Number(0)})
            return _Polynomial(make("+", total.row, pivot), make("-", total.column, pivot))
        return total


def _times(a: Expr | None, b: Expr | None) -> Expr | None:
    return make("*", a, b) if a and b else a or b


def _expand(site: Site) -> Expr | None:
    reduction, dims = site.reduction, site.symbols.dims
    if reduction.op not in ("sum", "mean") or reduction.condition or (dims[reduction.index].size or 0) < _SHALLOWEST:
        return None
    if any(contractions(as_loops(site.definition), site.symbols)):
        return None
    sides = [name for name in site.dims if (dims[name].size or math.inf) >= _NARROWEST and not dims[name].block]
    for row, column in itertools.combinations([name for name in sides if not site.structure.is_few(dims[name])], 2):
        polynomial = _Expander(row, column).expand(reduction.term)
        if polynomial and 0 < len(polynomial.products) <= _MOST_PRODUCTS and len(polynomial.monomials) > 1:
            return _guarded(site, polynomial)
    return None


def _guarded(site: Site, polynomial: _Polynomial) -> Expr:
    reduction, sums = site.reduction, dict[Expr, Read]()
    share = Number(1 / _MOST_CANCELLATION)

    def total(term: Expr) -> Read:
        if term not in sums:
            sums[term] = site.define(site.dims, Reduce("sum", reduction.index, term))
            site.symbols.exact.add(site.last_index)
        return sums[term]

    sides = [side for side in (polynomial.row, polynomial.column) if side]
    terms: list[Expr] = [total(side) for side in sides]
    bounds: list[Expr] = [site.define(site.dims, make("*", make("abs", each), share)) for each in terms]
    for (row, column), count in polynomial.products.items():
        squares = [make("*", row, row), make("*", column, column)]
        if squares != sides or count > 2:  # Otherwise the product is no larger than the two sides together.
            norms = [site.define(site.dims, make("sqrt", make("*", total(each), share))) for each in squares]
            bounds.append(join("*", [*norms, Number(float(count))]))
    for (row, column), count in polynomial.products.items():
        terms.append(make("*", total(make("*", row, column)), count))
    value = join("+", terms)
    size, written = make("abs", value), Reduce("sum", reduction.index, reduction.term)
    kept = make("and", make(">", size, join("+", bounds)), make("<", size, Number(math.inf)))
    value = Apply(UNLESS, (kept, value, rebind(written, site.symbols)))
    return value if reduction.op == "sum" else make("/", value, site.symbols.dims[reduction.index].size or 1)


RULE = Rule(
    "expand",
    "a polynomial in a sum is expanded into matrix products, and redone where it cancels",
    _expand,
    splits_sums=True,
)
