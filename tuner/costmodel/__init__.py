"""The cost model: it learns from trials which schedules are fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.space import Schedule
from tuner.trial import Measurement, Outcome

Row = Mapping[str, float]
"""A schedule's features, by name. A name that is absent counts as missing."""
Features = Callable[[Schedule], Row]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Examples:
    """The trials of one workload, on one device class with one thread count."""

    workload: str
    """Its hash."""
    label: str
    rows: Sequence[Row]
    """From `beside_default`."""
    speeds: Floats
    """From `score`. At least one is not a failure's."""


def beside_default(features: Row, default: Row) -> Row:
    """Features, and how each differs from the default schedule's. Differences carry best to another workload."""

    def scaled(name: str, value: float) -> float:
        return value if name.startswith("log_") else math.asinh(value)

    shared = (name for name in features if name in default)
    return {**features, **{f"change.{n}": scaled(n, features[n]) - scaled(n, default[n]) for n in shared}}


def matrix_of(rows: Sequence[Row], names: Sequence[str]) -> Floats:
    values = np.array([[row.get(name, math.nan) for name in names] for row in rows]).reshape(len(rows), len(names))
    clipped: Floats = np.clip(values, -1e30, 1e30)  # XGBoost holds float32 and refuses infinities.
    return clipped


def score(outcome: Outcome) -> float:
    """The label: the default's time over this time. A failure scores 0."""
    return 1 / outcome.relative if isinstance(outcome, Measurement) else 0.0
