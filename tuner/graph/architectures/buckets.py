"""Relative positions in buckets: one for each short distance, and ever wider ones for the longer.

Each table is by the query's position less the key's, from -n to n, and greater distances share its end values. The
logarithms are rounded to float32 as the originals' are, since that decides distances on a bucket's edge.
"""

from __future__ import annotations

import math

import numpy as np

from ragtune.runtime.arrays import Array


def _log(values: Array) -> Array:
    return np.asarray(np.log(values.astype(np.float64)), np.float32)


def t5_buckets(count: int, max_distance: int) -> Array:
    """T5's and MPNet's. The second half of the buckets is for keys after the query."""
    side, exact = count // 2, count // 4
    offset = np.arange(-max_distance - 1, max_distance + 2)
    distance = np.abs(offset)
    share = _log(np.maximum(distance, exact).astype(np.float32) / exact) / math.log(max_distance / exact)
    wide = np.minimum(exact + (share * (side - exact)).astype(np.int64), side - 1)
    return np.asarray(np.where(distance < exact, distance, wide) + side * (offset < 0))


def deberta_buckets(span: int, max_distance: int | None) -> Array:
    """2 * `span` buckets, with distance 0 in the middle. Without `max_distance`, none is wider than one position."""
    if max_distance is None:
        return np.minimum(np.arange(2 * span + 1), 2 * span - 1)
    exact = span // 2
    reach = (max_distance - 1) / exact
    farthest = max(math.ceil(exact * reach ** ((span - exact - 1) / (exact - 1))) + 2, span)
    offset = np.arange(-farthest, farthest + 1)
    distance = np.abs(offset)
    share = _log(np.maximum(distance, exact).astype(np.float32) / exact) / _log(np.array(reach, np.float32))
    wide = exact + np.ceil(share * (exact - 1)).astype(np.int64)
    return np.asarray(np.clip(span + np.sign(offset) * np.where(distance <= exact, distance, wide), 0, 2 * span - 1))
