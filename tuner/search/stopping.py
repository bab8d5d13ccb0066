"""When a search has no more to gain."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tuner.costmodel import score
from tuner.costmodel.model import TaskModel
from tuner.space import Schedule
from tuner.trial import TIE, Trial

_TRIALS_TO_STOP = 32
_PATIENCE = 16
_LAST_PATIENCE = 48
_LEAST_GAIN = 0.003
"""The gain that the most promising candidate must be expected to bring, as a share, for a stalled search to go on."""


def is_spent(known: Sequence[Trial], model: TaskModel, candidates: Sequence[Schedule]) -> bool:
    """The search has stalled, and either the model expects nothing more or it has long been wrong to."""
    speeds = np.array([score(trial.outcome) for trial in known if trial.outcome])
    if len(speeds) < _TRIALS_TO_STOP:
        return False
    stalled = len(speeds) - 1 - int(np.argmax(speeds * (1 + TIE) >= speeds.max()))
    return stalled >= _LAST_PATIENCE or (stalled >= _PATIENCE and _gain(model, candidates) < _LEAST_GAIN)


def _gain(model: TaskModel, candidates: Sequence[Schedule]) -> float:
    """The largest expected improvement on the best trial, as a share of its speed."""
    means, covariance = model.predict(candidates)
    doubts = np.sqrt(covariance.diagonal().clip(1e-12))
    leads = (means - model.best) / doubts
    chances = np.array([math.erfc(-lead / math.sqrt(2)) / 2 for lead in leads])
    return float((doubts * (leads * chances + np.exp(-(leads**2) / 2) / math.sqrt(2 * math.pi))).max() / model.best)
