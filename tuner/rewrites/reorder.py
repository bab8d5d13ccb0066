"""Multiplying a chain of products in the cheaper order.

    sum(j, sum(d, q[i,d] * k[j,d]) * v[j,e])    becomes    sum(d, q[i,d] * sum(j, k[j,d] * v[j,e]))

Under `j <= i` the inner sum would differ for each row, so the segment is cut into chunks. A chunk's rows take the
earlier chunks in the new order, through a running total, and their own chunk in the old one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from tuner.lowering.algebra import constant_of, factors_of, join, make, substitute
from tuner.lowering.band import window_of
from tuner.lowering.definitions import is_read_once, reduction_behind
from tuner.lowering.stages import Scan
from tuner.ops.ir import SEGMENT, Expr, Index, Number, Read, Reduce, free_indices
from tuner.rewrites.rule import Rule, Site, or_zero

_CLEAR_GAIN = 0.8
"""The new order must take no more than this share of the multiply-adds."""


def _reorder(site: Site) -> Expr | None:
    outer = site.reduction
    tests, factors = site.tests_for_terms(outer), factors_of(outer.term)
    if outer.op != "sum" or tests is None:
        return None
    for read in factors:
        inner = reduction_behind(read, "sum", site.definitions, site.symbols)
        if not inner or inner.condition or factors.count(read) > 1 or not isinstance(read, Read):
            continue
        others = [factor for factor in factors if factor != read]
        every = [*factors_of(inner.term), *others]
        varying = [factor for factor in every if outer.index in free_indices(factor)]
        fixed = [factor for factor in every if factor not in varying]
        inner_tests = site.tests_for_terms(inner) or []
        if not fixed or inner.index not in _indices(varying):
            continue
        old = _volume(site, {*site.dims, outer.index})
        if is_read_once(read.tensor, site.definitions):
            old += _volume(site, free_indices(inner) | {inner.index})
        new = _volume(site, _indices(varying)) + _volume(site, {*site.dims, inner.index})
        if outer.condition is None and new < _CLEAR_GAIN * old:
            order = _order(site, inner, fixed, varying)
            total = site.define(order, Reduce("sum", outer.index, join("*", varying)))
            product = Reduce("sum", inner.index, join("*", [*fixed, total]))
            return or_zero(tests + inner_tests, site.define(site.dims, product))
        if outer.condition is not None and (row := _causal_row(site, varying)):
            own_chunks = old * site.algorithm.chunk / site.algorithm.length
            if new + own_chunks / 2 < _CLEAR_GAIN * old / 2:
                return or_zero(tests + inner_tests, _in_chunks(site, row, inner, others, fixed, varying))
    return None


def _indices(terms: Iterable[Expr]) -> set[str]:
    return {name for term in terms for name in free_indices(term)} - {SEGMENT}


def _volume(site: Site, indices: Iterable[str]) -> float:
    def extent(name: str) -> float:
        dim, length = site.symbols.dims[name], site.algorithm.length
        if dim.block:
            return dim.block if dim.within else length / dim.block
        return dim.size or dim.typical or (1 if site.structure.is_few(dim) else length)

    return math.prod(extent(name) for name in indices if name != SEGMENT)


def _order(site: Site, inner: Reduce, fixed: list[Expr], varying: list[Expr]) -> list[str]:
    """Of the new inner sum's indices: those of both sides, then the next product's depth, then its columns."""
    shared = _indices(fixed) & _indices(varying)
    return [*(name for name in site.dims if name in shared), inner.index, *site.dims]


def _causal_row(site: Site, varying: list[Expr]) -> str | None:
    """The row, if the condition keeps the steps on one side of it, with or without its own."""
    outer, dims = site.reduction, site.symbols.dims
    window = outer.condition and window_of(outer.condition, outer.index)
    if not window or window.row not in site.dims or window.row in _indices(varying) or (window.first and window.last):
        return None
    row, step = dims[window.row], dims[outer.index]
    edge = constant_of(window.last) if window.last else constant_of(make("neg", window.first or Number(0)))
    return row.name if edge in (0, -1) and row.ragged and row.offsets == step.offsets and not row.block else None


def _in_chunks(site: Site, row: str, inner: Reduce, others: list[Expr], fixed: list[Expr], varying: list[Expr]) -> Expr:
    outer, symbols, size = site.reduction, site.symbols, site.algorithm.chunk
    assert outer.condition
    (chunk, place), (_, step) = symbols.blocks_of(row, size), symbols.blocks_of(outer.index, size)
    positions = {row: symbols.position(place), outer.index: symbols.position(step)}

    def cut(factors: Iterable[Expr]) -> Expr:
        return substitute(join("*", factors), positions)

    order = [chunk, *(name for name in _order(site, inner, fixed, varying) if name != row)]
    each = site.define(order, Reduce("sum", step, cut(varying)))
    other, window = symbols.fresh_index(chunk), window_of(outer.condition, outer.index)
    side = make("<" if window and window.last else ">", Index(other), Index(chunk))
    state = site.define(order, Scan("sum", other, substitute(each, {chunk: Index(other)}), side))

    shared = _indices(fixed) & _indices(varying)
    order = [chunk, *(name for name in site.dims if name in shared), place, *(n for n in site.dims if n != row)]
    scores = site.define([*order, step], Reduce("sum", inner.index, cut([inner.term])))
    condition = substitute(outer.condition, {row: Index(place), outer.index: Index(step)})
    own = site.define(order, Reduce("sum", step, cut([scores, *others]), condition))
    earlier = site.define(order, Reduce("sum", inner.index, cut([*fixed, state])))
    total = site.define(order, make("+", own, earlier))
    symbols.stored.add(total.tensor)
    return substitute(total, {chunk: make("//", Index(row), size), place: make("%", Index(row), size)})


RULE = Rule("reorder", "a chain of products is multiplied in the cheaper order, and in chunks if causal", _reorder)
