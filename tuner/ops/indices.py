"""Seeded indices, drawn as a workload says that they come."""

from __future__ import annotations

import math

import numpy as np

from ragtune.distributions import IndexLaw
from ragtune.errors import InputError
from ragtune.runtime.arrays import Array

UNIFORM, DISTINCT = IndexLaw(name="uniform"), IndexLaw(name="distinct")
_EXACT_RANKS = 1 << 16
_STRIDE = 2_654_435_761
"""A prime above any extent. Ranks times it are a permutation, so popular rows are not neighbours."""


def draw_indices(law: IndexLaw, extents: Array, counts: Array, rng: np.random.Generator) -> Array:
    """For each extent, that many indices below it. Distinct ones repeat only when the extent is used up."""
    bounds = np.repeat(extents, counts)
    if law.exponent:
        ranks = np.zeros(len(bounds), np.int64)
        for extent in np.unique(bounds).tolist():
            own = bounds == extent
            ranks[own] = _zipf_ranks(extent, law.exponent, rng.random(np.count_nonzero(own)))
        return np.asarray(ranks * _STRIDE % bounds)
    if law.name == "uniform":
        return rng.integers(0, bounds)
    parts = [
        np.resize(rng.choice(n, min(n, count), replace=False), count) for n, count in zip(extents, counts, strict=True)
    ]
    return np.concatenate([np.zeros(0, np.int64), *parts])


def draw_scores(name: str, law: IndexLaw, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Scores whose largest along the last axis falls by the law. That is so for log weights plus Gumbel noise."""
    if law.name == "distinct":
        raise InputError(f"shapes.indices.{name}: {name} holds scores, whose largest can be uniform or follow zipf")
    places = np.arange(shape[-1])
    log_weights = np.empty(len(places))
    log_weights[places * _STRIDE % max(len(places), 1)] = -(law.exponent or 0) * np.log1p(places)
    return log_weights + rng.gumbel(size=shape)


def _zipf_ranks(extent: int, exponent: float, quantiles: Array) -> Array:
    """From 0. Past the first ranks the weights are nearly a curve, so a huge table needs no array of them."""
    edges = np.arange(min(extent, _EXACT_RANKS) + 1.0)
    if extent > _EXACT_RANKS:
        steps = math.ceil(256 * math.log(extent / _EXACT_RANKS))
        edges = np.concatenate([edges, np.geomspace(_EXACT_RANKS, extent, steps + 1)[1:]])
    below = np.concatenate([[0], np.cumsum(np.diff(edges) * ((edges[:-1] + edges[1:] + 1) / 2) ** -exponent)])
    ranks: Array = np.interp(quantiles * below[-1], below, edges).astype(np.int64).clip(max=extent - 1)
    return ranks
