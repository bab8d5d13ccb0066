"""Splitting a reduction over a segment into blocks, which threads share, and merging their results in order.

    sum(j, x[j])    becomes    sum(c, sum(t, x[c * size + t]))

A softmax keeps a maximum and a denominator for each block, and the merge rescales them, as in Flash-Decoding (Dao,
Haziza, Massa and Sizov, 2023). The blocks follow from the length alone, so every thread count gives the same result.
"""

from __future__ import annotations

import math

from tuner.lowering.algebra import Interval, factors_of, join, make, parts, reads, substitute
from tuner.lowering.band import may_hold
from tuner.lowering.definitions import is_read_once, read_of, reduction_behind
from tuner.lowering.stages import LOWEST_FLOAT
from tuner.ops.ir import Expr, Index, Length, Number, Read, Reduce, free_indices
from tuner.rewrites.cutting import Cut
from tuner.rewrites.rule import Rule, Site

_LOWEST = Number(LOWEST_FLOAT)


def _split(site: Site) -> Expr | None:
    reduction, dims = site.reduction, site.symbols.dims
    dim, others = dims[reduction.index], [name for name in site.dims if name != reduction.index]
    # A result with rows of its own is shared out by those.
    if not dim.ragged or dim.block or any(dims[n].ragged and not site.structure.is_few(dims[n]) for n in others):
        return None
    if site.structure.is_few(dim) or (reduction.condition and reduction.op not in ("sum", "softmax")):
        return None
    if reduction.op == "softmax":
        return _softmax(site)
    factors = factors_of(reduction.term) if reduction.op == "sum" else []
    for weights in factors:
        softmax = reduction_behind(weights, "softmax", site.definitions, site.symbols)
        if not softmax or softmax.index != reduction.index or len(factors) < 2 or factors.count(weights) > 1:
            continue
        same = not reduction.condition or set(parts("and", reduction.condition)) == set(parts("and", softmax.condition))
        if same and isinstance(weights, Read) and is_read_once(weights.tensor, site.definitions):
            return _weighted_sum(site, weights, softmax, join("*", (factor for factor in factors if factor != weights)))
    cut = _cut(site)
    blocks = site.define([cut.outer, *others], _within(cut, reduction.op, cut(reduction.term), reduction.condition))
    return _mean(site, cut, blocks) if reduction.op == "mean" else _merged(site, cut, reduction.op, blocks)


def _cut(site: Site, inner_last: bool = False) -> Cut:
    index, size = site.reduction.index, site.algorithm.split_block
    return Cut(site, index, *site.symbols.blocks_of(index, size), size, inner_last)


def _within(cut: Cut, op: str, term: Expr, condition: Expr | None) -> Reduce:
    return Reduce(op, cut.inner, term, condition and cut(condition))


def _merged(site: Site, cut: Cut, op: str, term: Expr) -> Read:
    return site.define(site.dims, Reduce(op, cut.outer, term))


def _mean(site: Site, cut: Cut, blocks: Read) -> Expr:
    """About the first block's mean, so that the mean of equal terms is exact."""
    length, first = Length(cut.index), substitute(blocks, {cut.outer: Number(0)})
    pivot = site.define(site.dims, make("where", make("<", make("abs", first), Number(math.inf)), first, Number(0.0)))
    share = make("/", make("minimum", make("-", length, make("*", Index(cut.outer), cut.size)), cut.size), length)
    return make("+", pivot, _merged(site, cut, "sum", make("-", make("*", blocks, share), make("*", pivot, share))))


def _weighted_sum(site: Site, read: Read, softmax: Reduce, values: Expr) -> Expr:
    dims = site.symbols.dims
    rows = [name for name in site.dims if name not in free_indices(values)]
    cut = _cut(site, inner_last=all(site.structure.is_few(dims[name]) for name in rows))
    if softmax.condition and not reads(softmax.condition):
        box: dict[str, Interval] = {name: (Number(0), make("-", Length(name), 1)) for name in site.dims}
        start = make("*", Index(cut.outer), cut.size)
        cut.condition = may_hold(softmax.condition, box | {cut.index: (start, make("+", start, cut.size - 1))})
    weights, peak, denominator = _blocks(site, cut, softmax, keep_weights=True)
    cut.condition, cut.inner_last = None, False
    totals = site.define(
        [cut.outer, *site.dims], _within(cut, "sum", make("*", weights, cut(values)), softmax.condition)
    )
    _, rescale, scale = _across_blocks(site, cut, read, peak, denominator)
    return make("*", _merged(site, cut, "sum", make("*", rescale, totals)), scale)


def _softmax(site: Site) -> Expr:
    softmax, cut = site.reduction, _cut(site)
    cut.takes_producers = False  # The last pass reads the scores again.
    _, peak, denominator = _blocks(site, cut, softmax, keep_weights=False)
    maximum, _, scale = _across_blocks(site, cut, read_of(site.definition.target), peak, denominator)
    share = make("*", make("exp", make("-", softmax.term, maximum)), scale)
    return make("where", softmax.condition, share, 0) if softmax.condition else share


def _blocks(site: Site, cut: Cut, softmax: Reduce, keep_weights: bool) -> tuple[Expr, Expr, Read]:
    """Each block's weights, the maximum that they are relative to, and their sum."""
    order = cut.order((*(name for name in site.dims if name != cut.index), cut.index))
    score = cut(softmax.term)
    shift = make("maximum", site.define(order, _within(cut, "max", score, softmax.condition)), _LOWEST)
    site.symbols.shifts.add(site.last_index)
    weights = make("exp", make("-", score, shift))
    if keep_weights:
        weights = site.define(order, weights)
        site.symbols.stored.add(weights.tensor)
    denominator = site.define(order, _within(cut, "sum", weights, softmax.condition))
    # The maximum of no scores is 0, which must not count.
    return weights, make("where", make("==", denominator, 0), _LOWEST, shift), denominator


def _across_blocks(site: Site, cut: Cut, softmax: Read, peak: Expr, denominator: Read) -> tuple[Read, Read, Read]:
    """The segment's maximum, each block's rescale to it, and one over the segment's denominator."""
    maximum = _merged(site, cut, "max", peak)
    rescale = site.define([cut.outer, *site.dims], make("exp", make("-", peak, maximum)))
    total = _merged(site, cut, "sum", make("*", rescale, denominator))
    site.log_totals.append((softmax, make("+", maximum, make("log", total))))
    return maximum, rescale, site.define(site.dims, make("where", make("==", total, 0), 0, make("/", 1, total)))


RULE = Rule("split_block", "a long reduction is split into blocks, which threads share, and merged", _split)
