"""The cost model: it learns from trials which schedules are fast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tuner.space import Schedule, Space
from tuner.trial import Measurement, Outcome

Row = Mapping[str, float]
"""A schedule's features, by name. A name that is absent counts as missing."""


class CostModel(Protocol):
    def predict(self, rows: Sequence[Row]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each row's score, and how unsure the model is of it."""


def score(outcome: Outcome) -> float:
    """The label: the default's time over this time. A failure scores 0."""
    return 1 / outcome.relative if isinstance(outcome, Measurement) else 0.0


def knob_features(space: Space, schedule: Schedule) -> dict[str, float]:
    """The knobs themselves, which cover whatever the back end's features miss."""
    row = {}
    for knob in space.knobs:
        value = schedule[knob.name]
        if all(isinstance(choice, int) for choice in knob.choices):
            row[f"knob.{knob.name}"] = float(value)
        else:
            row.update({f"knob.{knob.name}={choice}": float(choice == value) for choice in knob.choices})
    return row
