"""A Gaussian process on one task's trials. It learns where the transferred model is wrong, and says how sure it is.

Trees need hundreds of trials. This needs a handful, since it starts from the transferred scores, and finds which
inputs matter by the likelihood of what was measured. Its kernel is a constant, a slope on the transferred scores, a
linear kernel and a radial basis function; the last two share a weight for each input.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import Bounds, minimize

from tuner.costmodel import Floats

_EVALUATIONS = 6
"""Of the likelihood, after which the optimiser takes no new step. More find no better schedules."""
_FARTHEST = 5.0
"""In standard deviations of the prior. A wild step could leave the kernel too ill-conditioned to factorise."""
_PRIOR_SCALES = (0.3, 0.3, 0.4, 0.03)
"""As shares of the speeds' variance: the slope, the linear kernel, the radial basis function, and noise."""
_SCALE_DEVIATION = 1.0
_WEIGHT_DEVIATION = 1.2
"""The standard deviations of the priors on the logarithms of a scale and of an input's weight."""
_LEAST_SPREAD = 0.05
_LEAST_NOISE = 0.008
_SLOWEST = 0.6
"""Of the best's speed. Slower trials and failures are compressed, so as not to drown what sets the rest apart."""


class GaussianProcess:
    """`inputs` have a row for each trial, in columns of unit spread. `expected` are the transferred speeds, or ones."""

    def __init__(self, inputs: Floats, expected: Floats, speeds: Floats) -> None:
        self._top = max(float(speeds.max()), 1e-9) if speeds.any() else 1.0
        self._expected_top = float(expected.max())
        shares, trend = _compressed(speeds / self._top), self._trend(expected)
        self._offset, self._centre = float(np.mean(shares - trend)), float(trend.mean())
        residuals = shares - trend - self._offset
        self._spread = max(float(residuals.std()), _LEAST_SPREAD)
        self._inputs, self._slope = inputs, (trend - self._centre) / self._spread
        self._targets = residuals / self._spread

        count = inputs.shape[1]
        self._prior_means = np.log([*_PRIOR_SCALES, *[1 / max(count, 1)] * count])
        self._prior_deviations = np.repeat([_SCALE_DEVIATION, _WEIGHT_DEVIATION], [len(_PRIOR_SCALES), count])
        start = np.zeros(len(self._prior_means))
        best = minimize(
            self._loss,
            start,
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(ub=_FARTHEST),
            options={"maxfun": _EVALUATIONS},
        )
        self._condition(best.x)

    def posterior(self, inputs: Floats, expected: Floats) -> tuple[Floats, Floats]:
        """The mean speeds of these schedules, and their covariance."""
        trend = self._trend(expected)
        slope = (trend - self._centre) / self._spread
        across = sum(self._kernels(inputs, slope, self._inputs, self._slope), np.ones((1, 1)))
        among = sum(self._kernels(inputs, slope, inputs, slope), np.ones((1, 1)))
        means = trend + self._offset + self._spread * (across @ self._alpha)
        explained = solve_triangular(self._factor, across.T, lower=True)
        return self._top * means, (self._top * self._spread) ** 2 * (among - explained.T @ explained)

    @property
    def noise(self) -> float:
        """The variance of a measured speed."""
        return float(self._top**2 * (self._scales[3] * self._spread**2 + _LEAST_NOISE**2))

    def _trend(self, expected: Floats) -> Floats:
        return _compressed(expected / self._expected_top)

    def _kernels(self, left: Floats, left_slope: Floats, right: Floats, right_slope: Floats) -> list[Floats]:
        products = (left * self._weights) @ right.T
        distances = (left**2 @ self._weights)[:, None] + right**2 @ self._weights - 2 * products
        slope, linear, radial, _ = self._scales
        return [slope * np.outer(left_slope, right_slope), linear * products, radial * np.exp(-distances / 2)]

    def _condition(self, hyperparameters: Floats) -> list[Floats]:
        """Take these hyperparameters, in standard deviations from their prior. Returns the trials' kernels."""
        values = np.exp(self._prior_means + self._prior_deviations * hyperparameters)
        self._scales, self._weights = values[: len(_PRIOR_SCALES)], values[len(_PRIOR_SCALES) :]
        kernels = self._kernels(self._inputs, self._slope, self._inputs, self._slope)
        noise = self._scales[3] + (_LEAST_NOISE / self._spread) ** 2
        self._factor = cholesky(sum(kernels, 1 + noise * np.eye(len(self._targets))), lower=True)
        self._alpha = cho_solve((self._factor, True), self._targets)
        return kernels

    def _loss(self, hyperparameters: Floats) -> tuple[float, Floats]:
        """The negative logarithm of the marginal likelihood times the prior, and its gradient."""
        kernels, inputs = self._condition(hyperparameters), self._inputs
        likelihood = -self._targets @ self._alpha / 2 - np.log(self._factor.diagonal()).sum()
        precision = cho_solve((self._factor, True), np.eye(len(inputs)))
        by_covariance = (np.outer(self._alpha, self._alpha) - precision) / 2
        by_scale = [*((by_covariance * each).sum() for each in kernels), self._scales[3] * np.trace(by_covariance)]
        radial = by_covariance * kernels[2]
        by_products = self._scales[1] * by_covariance + radial
        by_weight = (by_products @ inputs * inputs).sum(axis=0) - radial.sum(axis=1) @ inputs**2
        gradient = self._prior_deviations * np.concatenate([by_scale, by_weight * self._weights])
        return hyperparameters @ hyperparameters / 2 - likelihood, hyperparameters - gradient


def _compressed(shares: Floats) -> Floats:
    return np.where(shares < _SLOWEST, _SLOWEST + (shares - _SLOWEST) / 4, shares)
