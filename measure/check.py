"""The one comparison of an output with what it should be."""

from __future__ import annotations

import math

import numpy as np

from ragtune.runtime.arrays import Array


class WrongResult(Exception):
    pass


def scale_of(values: Array) -> float:
    """The largest magnitude, or 1 if all are 0."""
    return _largest(values) or 1.0


def difference(output: Array, expected: Array, scale: float | None = None) -> float:
    """The largest, as a share of `scale`, by default the expected output's. A NaN on either side gives NaN."""
    if expected.dtype.kind in "biu":
        output, expected = output.astype(np.int64), expected.astype(np.int64)
    with np.errstate(invalid="ignore"):
        return _largest(output - expected) / (scale or scale_of(expected))


class Reference:
    """Some rows of a result: `output[positions]` should be `values`. Where those are not finite, anything passes."""

    def __init__(self, positions: Array, values: Array, judged: Array | bool = True) -> None:
        self._positions, self._finite = positions, np.isfinite(values) & judged
        self.is_finite = bool(self._finite.all())
        self._values = values if self.is_finite else np.where(self._finite, values, 0)
        self.scale = scale_of(self._values)

    def check(self, output: Array, tolerance: float, least_scale: float = 0.0) -> float:
        """The output's error, as a share of the scale. Raises WrongResult if that is beyond `tolerance`."""
        found = np.atleast_1d(output)[self._positions]
        if found.dtype.kind in "biu":
            found = found.astype(np.int64)
        if not self.is_finite:
            found[~self._finite] = 0
        error = difference(found, self._values, max(self.scale, least_scale))
        if error <= tolerance:
            return error
        row, *rest = first_of(np.abs(found - self._values))
        place, expected = [int(self._positions[row]), *rest], self._values[row, *rest]
        problem = f"out{place} is {found[row, *rest]:.6g} where the reference has {expected:.6g}"
        if math.isfinite(error):
            problem += f": {error:.1e} of the output's scale, and {tolerance:.0e} is allowed"
        raise WrongResult(problem)


def first_of(values: Array) -> list[int]:
    """The place of the first NaN, or else of the first among the largest."""
    return [int(at) for at in np.unravel_index(values.argmax(), values.shape)]


def _largest(values: Array) -> float:
    return float(np.maximum(abs(float(values.max(initial=0))), abs(float(values.min(initial=0)))))
