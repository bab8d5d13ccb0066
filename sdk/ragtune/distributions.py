"""Parametric length distributions, each of which maps quantiles in (0, 1) to lengths, and the laws of indices."""

from __future__ import annotations

from statistics import NormalDist
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from ragtune.limits import MAX_LENGTH
from ragtune.validation import Counted

Bound = Annotated[int, Field(strict=True, ge=0, le=MAX_LENGTH)]
Quantiles = NDArray[np.float64]


class _Distribution(Counted):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    min: Bound = 1
    max: Bound

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min must not exceed max: {self.min} is above {self.max}")
        return self

    def _clip(self, lengths: NDArray[np.float64]) -> NDArray[np.int64]:
        """What lies past a bound lands on it, as when a tokenizer truncates."""
        clipped: NDArray[np.int64] = np.clip(np.rint(lengths), self.min, self.max).astype(np.int64)
        return clipped


class Uniform(_Distribution):
    name: Literal["uniform"]

    def at(self, quantiles: Quantiles) -> NDArray[np.int64]:
        return self._clip(self.min + np.floor(quantiles * (self.max - self.min + 1)))


class Normal(_Distribution):
    name: Literal["normal"]
    mean: Annotated[float, Field(strict=True, ge=0, le=MAX_LENGTH)]
    std: Annotated[float, Field(strict=True, ge=0, le=MAX_LENGTH)]

    def at(self, quantiles: Quantiles) -> NDArray[np.int64]:
        return self._clip(self.mean + self.std * _standard_normal(quantiles))


class Lognormal(_Distribution):
    name: Literal["lognormal"]
    median: Annotated[float, Field(strict=True, gt=0, le=MAX_LENGTH)]
    sigma: Annotated[float, Field(strict=True, ge=0, le=50)]

    def at(self, quantiles: Quantiles) -> NDArray[np.int64]:
        return self._clip(self.median * np.exp(self.sigma * _standard_normal(quantiles)))


class Zipf(_Distribution):
    """The k-th length from `min` has weight `k ** -exponent`."""

    name: Literal["zipf"]
    exponent: Annotated[float, Field(strict=True, gt=0, le=50)]

    def at(self, quantiles: Quantiles) -> NDArray[np.int64]:
        below = np.cumsum(np.arange(1.0, self.max - self.min + 2) ** -self.exponent)
        return self._clip(self.min + np.searchsorted(below, quantiles * below[-1]).astype(np.float64))


Distribution = Annotated[Uniform | Normal | Lognormal | Zipf, Field(discriminator="name")]


class IndexLaw(Counted):
    """How an input's indices come. With `zipf`, the k-th most popular has weight `k ** -exponent`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Literal["uniform", "zipf", "distinct"]
    exponent: Annotated[float, Field(strict=True, gt=0, le=50)] | None = None

    @model_validator(mode="after")
    def _only_zipf_has_an_exponent(self) -> Self:
        if (self.name == "zipf") != (self.exponent is not None):
            raise ValueError('zipf takes an exponent, as in {"name": "zipf", "exponent": 1.1}, and no other law does')
        return self


def _standard_normal(quantiles: Quantiles) -> NDArray[np.float64]:
    inverse = NormalDist().inv_cdf
    return np.array([inverse(quantile) for quantile in np.clip(quantiles, 1e-12, 1 - 1e-12).tolist()], np.float64)


def _from_name(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


IndexLawOrName = Annotated[IndexLaw, BeforeValidator(_from_name, IndexLaw | Literal["uniform", "distinct"])]
