"""When a search has no more to gain."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from tuner.costmodel import score
from tuner.costmodel.model import TaskModel
from tuner.space import Schedule
from tuner.trial import TIE, Trial

_TRIALS_TO_STOP = 32
_PATIENCE = 16
_LAST_PATIENCE = 48
_LEAST_GAIN = 0.003
"""The gain that the best candidate must be expected to bring, as a share, for a stalled search to go on."""


def has_converged(known: Sequence[Trial], model: TaskModel, candidates: Sequence[Schedule]) -> bool:
    """The search has stalled, and either the model expects nothing more or it has long been wrong to."""
    speeds = np.array([score(trial.outcome) for trial in known if trial.outcome])
    if len(speeds) < _TRIALS_TO_STOP:
        return False
    ties_with_best = np.flatnonzero(speeds * (1 + TIE) >= speeds.max())
    stalled = len(speeds) - 1 - int(ties_with_best[0])
    if stalled >= _LAST_PATIENCE:
        return True
    return stalled >= _PATIENCE and _expected_improvement(model, candidates) < _LEAST_GAIN


def _expected_improvement(model: TaskModel, candidates: Sequence[Schedule]) -> float:
    """The largest on the best trial, as a share of its speed."""
    means, covariance = model.predict(candidates)
    deviations = np.sqrt(covariance.diagonal().clip(1e-12))
    z = (means - model.best) / deviations
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return float((deviations * (z * ndtr(z) + density)).max() / model.best)
