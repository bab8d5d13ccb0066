"""What a sample of attention's bias says about all lengths: a window, and how the bias goes on past the sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.padding.values import HIDDEN, ByDistance


@dataclass(frozen=True)
class _Side:
    """The keys before a query, or those after it."""

    bias: Array
    """[steps from the query, heads], as far as the sample goes, and with 0 beyond the reach."""
    reach: int | None
    table: int | None
    """How many steps a table must hold for the rest to follow from it. None if the sample does not show that."""
    slopes: Array


def by_distance(bias: Array, is_open: bool) -> ByDistance:
    """`bias` is [2n - 1, heads], by the query's position less the key's. `is_open`: the model takes more than n."""
    middle = len(bias) // 2
    before, after = _side(bias[middle:]), _side(bias[middle::-1])
    reach, whole = (before.reach, after.reach), np.concatenate([after.bias[:0:-1], before.bias]).T
    if not whole.any():
        return ByDistance(reach)
    if not is_open or before.table is None or after.table is None:
        return ByDistance(reach, whole, longest=middle + 1)
    steps, slopes = max(before.table, after.table), np.stack([after.slopes, before.slopes])
    return ByDistance(reach, whole[:, middle - steps : middle + steps + 1], slopes if slopes.any() else None)


def _side(bias: Array) -> _Side:
    seen, flat = bias.max(1) > HIDDEN, np.zeros(bias.shape[1])
    last = int(np.flatnonzero(seen)[-1])
    # A pattern counts as going on for ever if it holds over the last three quarters. Buckets that double do not.
    quarter = len(bias) // 4
    if last + 1 < len(bias) and (seen[:last].all() or last <= quarter):
        inside = np.where(np.arange(len(bias))[:, None] <= last, bias, np.float32(0))
        return _Side(inside, last, last, flat)
    for start in (0, *(2**power for power in range(quarter.bit_length()))):
        tail = bias[start:].astype(np.float64)
        slopes = (tail[-1] - tail[0]) / max(len(tail) - 1, 1)
        if np.allclose(tail, tail[0] + np.arange(len(tail))[:, None] * slopes, rtol=1e-6, atol=1e-6):
            return _Side(bias, None, start, slopes)
    return _Side(bias, None, None, flat)
