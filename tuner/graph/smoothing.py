"""Making a product fit for int8 on a CPU, from samples of its input.

    x @ weight.T  =  ((x - centre) * factors) @ (weight / factors).T  +  weight @ centre

Only the first product is rounded. Most of what tokens have in common is in the centre, so the weights' rounding does
not shift them all the same way, which pooling would not average out. The factors move the size of a few large channels
into the weights: SmoothQuant (Xiao, Lin, Seznec, Wu, Demouth and Han, 2023). A kernel still scales each token to fill
int8, so nothing is ever clipped. The samples also guide how the weights are rounded.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.calibration import annotate_layers, with_a_floor
from tuner.graph.ir import Graph
from tuner.graph.weight_rounding import Grid, RoundedWeight, feedback_from, round_weight

_STRENGTHS = (0, 35, 50, 65, 80)
_SAMPLE_ROWS = 256
_TINY = 1e-30


@dataclass(frozen=True)
class Smoothing:
    strength: int
    """SmoothQuant's alpha in percent: how much of a channel's size the weights take on. 0 only centres."""
    error: float
    """On the samples with the nearest weights, as a share of the product's norm."""
    centre: Array = field(repr=False)
    factors: Array = field(repr=False)
    weights: Mapping[Grid, RoundedWeight] = field(repr=False, default_factory=dict)
    """The weight over the factors."""


def smooth(graph: Graph, samples: Mapping[str, Array], kept: int = 1, grids: Sequence[Grid] = ("bytes",)) -> Graph:
    """Each product over tokens gets the attribute `smoothings`: the `kept` with the least error, the best first."""
    return annotate_layers(graph, samples, functools.partial(_smoothings, kept, grids))


def _smoothings(kept: int, grids: Sequence[Grid], x: Array, weight: Array, exact: Array) -> dict[str, Any]:
    centre, rows = x.mean(0), slice(None, None, max(1, len(x) // _SAMPLE_ROWS))
    x_sizes, weight_sizes = _channel_sizes(x - centre), _channel_sizes(weight)
    centred, wanted = x[rows] - centre, exact[rows] - weight @ centre

    def with_strength(strength: int) -> Smoothing:
        alpha = strength / 100
        factors = weight_sizes ** (1 - alpha) / x_sizes**alpha if strength else np.ones_like(centre)
        factors /= np.median(factors)
        error = np.linalg.norm(_as_packed(centred * factors) @ _rounded(weight / factors).T - wanted)
        return Smoothing(strength, float(error / (np.linalg.norm(exact[rows]) + _TINY)), centre, factors)

    def with_weights(smoothing: Smoothing) -> Smoothing:
        factors = smoothing.factors
        own = None if feedback is None else feedback * (factors[:, None] / factors)
        return replace(smoothing, weights={grid: round_weight(weight / factors, grid, own) for grid in grids})

    feedback = feedback_from(x - centre, x_sizes)
    best = sorted(map(with_strength, _STRENGTHS), key=lambda each: each.error)[:kept]
    return {"smoothings": tuple(map(with_weights, best))}


def _channel_sizes(matrix: Array) -> Array:
    return with_a_floor(np.sqrt(np.square(matrix).mean(0)), 1e-15)


def _as_packed(rows: Array) -> Array:
    steps = np.maximum((rows.max(1, initial=0) - rows.min(1, initial=0)) / 252, _TINY)[:, None]
    result: Array = np.rint(rows / steps) * steps
    return result


def _rounded(rows: Array) -> Array:
    steps = np.maximum(np.abs(rows).max(1, keepdims=True) / 127, _TINY)
    result: Array = np.rint(rows / steps) * steps
    return result
