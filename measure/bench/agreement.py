"""How far a peer's results are from the bundle's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from measure.check import difference
from ragtune.runtime.arrays import Array

Results = Sequence[Array]
"""Each of a call's results, flat, in float32 or int64."""


def allowed_difference(tolerance: float) -> float:
    """Between a peer's output and the bundle's, each of which has its own error."""
    return max(2 * tolerance, 1e-3)


def gap_between(found: Results, expected: Results) -> float:
    """The largest of any result. For floats it is a share of that result's scale, and a NaN gives NaN.

    For integers it is the share of them that differ, since two right answers may decide a near tie differently.
    """
    if [each.size for each in found] != [each.size for each in expected]:
        return math.inf
    return float(np.max([_gap(*pair) for pair in zip(found, expected, strict=True)]))


def _gap(found: Array, expected: Array) -> float:
    if expected.dtype.kind == "i":
        return int(np.count_nonzero(found != expected)) / max(expected.size, 1)
    if (infinite := np.isinf(expected)).any():  # as `lse` is for a query with no keys
        compared = ~infinite | (found != expected)
        found, expected = found[compared], expected[compared]
    return difference(found, expected)
