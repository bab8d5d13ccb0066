"""A Gaussian process on one task's trials. It learns where the transferred model is wrong, and says how sure it is.

Trees need hundreds of trials. This needs a handful, since it starts from the transferred scores, and finds which
inputs matter by the likelihood of what was measured.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_STEPS = 20
_STEP_SIZE = 0.2
_SCALES = np.log([0.3, 0.3, 0.4, 0.03])
"""To start from, as shares of the speeds' variance: the transferred scores' slope, linear effects, the rest, noise."""
_SCALE_DOUBT = 1.0
_INPUT_DOUBT = 1.2
"""How far, in logarithms, the evidence may move a scale and an input's weight."""
_LEAST_SPREAD = 0.05
_LEAST_NOISE = 0.008
_SLOWEST = 0.6
"""Of the best's speed. Slower trials and failures are drawn in, so that they do not drown what sets the rest apart."""


class Process:
    """`inputs` have a row for each trial, in columns of unit spread. `expected` are the transferred speeds, or ones."""

    def __init__(self, inputs: Array, expected: Array, speeds: Array) -> None:
        self._top = max(float(speeds.max()), 1e-9) if speeds.any() else 1.0
        self._expected_top = float(expected.max())
        shares, trend = _drawn_in(speeds / self._top), self._trend(expected)
        self._offset, self._centre = float(np.mean(shares - trend)), float(trend.mean())
        residuals = shares - trend - self._offset
        self._spread = max(float(residuals.std()), _LEAST_SPREAD)
        self._inputs, self._slope = inputs, (trend - self._centre) / self._spread
        self._fit(residuals / self._spread)

    def posterior(self, inputs: Array, expected: Array) -> tuple[Array, Array]:
        """The mean speeds of these schedules, and their covariance."""
        trend = self._trend(expected)
        slope = (trend - self._centre) / self._spread
        across = sum(self._parts(inputs, slope, self._inputs, self._slope), np.ones((1, 1)))
        among = sum(self._parts(inputs, slope, inputs, slope), np.ones((1, 1)))
        means = trend + self._offset + self._spread * (across @ self._alpha)
        return self._top * means, (self._top * self._spread) ** 2 * (among - across @ self._inverse @ across.T)

    @property
    def noise(self) -> float:
        """The variance of a measured speed."""
        return float(self._top**2 * (self._scales[3] * self._spread**2 + _LEAST_NOISE**2))

    def _trend(self, expected: Array) -> Array:
        return _drawn_in(expected / self._expected_top)

    def _parts(self, left: Array, left_slope: Array, right: Array, right_slope: Array) -> list[Array]:
        products = (left * self._weights) @ right.T
        distances = (left**2 @ self._weights)[:, None] + right**2 @ self._weights - 2 * products
        slope, linear, smooth, _ = self._scales
        return [slope * np.outer(left_slope, right_slope), linear * products, smooth * np.exp(-distances / 2)]

    def _fit(self, values: Array) -> None:
        """Climb the marginal likelihood, in the logarithms of the scales and of the inputs' weights."""
        inputs, count = self._inputs, self._inputs.shape[1]
        start = np.concatenate([_SCALES, np.full(count, -np.log(max(count, 1)))])
        doubts = np.concatenate([np.full(len(_SCALES), _SCALE_DOUBT), np.full(count, _INPUT_DOUBT)])
        logs, squares = start.copy(), np.zeros(len(start))
        for step in range(1, _STEPS + 1):
            self._scales, self._weights = np.exp(logs[: len(_SCALES)]), np.exp(logs[len(_SCALES) :])
            parts = self._parts(inputs, self._slope, inputs, self._slope)
            noise = self._scales[3] + (_LEAST_NOISE / self._spread) ** 2
            self._inverse = np.linalg.inv(sum(parts, 1 + noise * np.eye(len(values))))
            self._alpha = self._inverse @ values
            pull = (np.outer(self._alpha, self._alpha) - self._inverse) / 2
            smooth = pull * parts[2]
            by_input = ((self._scales[1] * pull + smooth) @ inputs * inputs).sum(axis=0) - smooth.sum(1) @ inputs**2
            by_scale = [*((pull * part).sum() for part in parts), self._scales[3] * np.trace(pull)]
            gradient = np.concatenate([by_scale, by_input * self._weights]) - (logs - start) / doubts**2
            squares += gradient**2
            logs += _STEP_SIZE * gradient / np.sqrt(squares / step + 0.01)


def _drawn_in(shares: Array) -> Array:
    return np.where(shares < _SLOWEST, _SLOWEST + (shares - _SLOWEST) / 4, shares)
