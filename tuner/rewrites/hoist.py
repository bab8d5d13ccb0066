"""Moving what does not change out of a reduction, where that takes an index out with it or frees a product.

sum(j, a * x[j])    becomes    a * sum(j, x[j])
max(j, a + x[j])    becomes    a + max(j, x[j])
sum(j, a + x[j])    becomes    len(j) * ((a + pivot) + mean(j, x[j] - pivot)),  with pivot = mean(j, x[j])

The pivot keeps `x[i] - x[j]` accurate far from the origin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tuner.lowering.algebra import factors_of, join, make
from tuner.ops.ir import SEGMENT, Apply, Expr, Length, Reduce, free_indices
from tuner.rewrites.rule import Rule, Site, or_zero


def _hoist(site: Site) -> Expr | None:
    reduction = site.reduction
    tests = site.tests_for_terms(reduction)
    if tests is None or reduction.op == "softmax":
        return None
    value = _factors_out(site, reduction) or _terms_out(site, reduction)
    return value and or_zero(tests, value)


def _factors_out(site: Site, reduction: Reduce) -> Expr | None:
    factors = factors_of(reduction.term)
    varying = [factor for factor in factors if reduction.index in free_indices(factor)]

    def rides_along(factor: Expr) -> bool:
        return any(free_indices(factor) - {SEGMENT} <= free_indices(other) for other in varying)

    if reduction.op not in ("sum", "mean") or not varying or all(map(rides_along, factors)):
        return None
    total = site.define(site.dims, replace(reduction, term=join("*", filter(rides_along, factors))))
    return join("*", [total, *(factor for factor in factors if not rides_along(factor))])


def _terms_out(site: Site, reduction: Reduce) -> Expr | None:
    terms = _terms_of(reduction.term)
    varying = [term for term in terms if reduction.index in free_indices(term)]
    fixed = [term for term in terms if term not in varying]
    if not varying or _indices(fixed) <= _indices(varying):
        return None
    inner, outer = join("+", varying), join("+", fixed)
    if reduction.op in ("max", "min"):
        return make("+", outer, site.define(site.dims, replace(reduction, term=inner)))
    if reduction.condition is not None:
        return None
    pivot = site.define(site.dims, Reduce("mean", reduction.index, inner))
    rest = site.define(site.dims, Reduce("mean", reduction.index, make("-", inner, pivot)))
    mean = make("+", make("+", outer, pivot), rest)
    return make("*", mean, Length(reduction.index)) if reduction.op == "sum" else mean


def _terms_of(expr: Expr) -> list[Expr]:
    match expr:
        case Apply(op="+", args=(left, right)):
            return [*_terms_of(left), *_terms_of(right)]
        case Apply(op="-", args=(left, right)):
            return [*_terms_of(left), *(make("neg", term) for term in _terms_of(right))]
    return [expr]


def _indices(terms: Sequence[Expr]) -> set[str]:
    return {name for term in terms for name in free_indices(term)} - {SEGMENT}


RULE = Rule("hoist", "factors and terms that do not change are moved out of a reduction", _hoist, splits_sums=True)
