"""Gradient-boosted trees, trained afresh on a task's trials."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xgboost
from numpy.typing import NDArray

from tuner.costmodel import Row

_MEMBERS = 3
_TREES = 40
_PARAMETERS = {
    "objective": "reg:squarederror",
    "tree_method": "exact",
    "max_depth": 4,
    "eta": 0.2,
    "lambda": 0.3,
    "min_child_weight": 0,
    "subsample": 0.8,
    "colsample_bylevel": 0.4,
    "nthread": 1,  # Other cores may be timing.
    "verbosity": 0,
}


class BoostedTrees:
    """A few boosters with different seeds. Where they disagree, the model is unsure."""

    def __init__(self, rows: Sequence[Row], scores: Sequence[float], seed: int) -> None:
        self._names = sorted({name for row in rows for name in row})
        labels = np.asarray(scores)
        # Errors among the fast schedules matter most: the slow ones only have to stay behind them.
        weights = np.maximum(labels / max(labels.max(), 1e-9), 0.4) ** 2
        data = xgboost.DMatrix(self._matrix(rows), label=labels, weight=weights, nthread=1)
        self._members = [
            xgboost.train({**_PARAMETERS, "seed": seed + member}, data, _TREES) for member in range(_MEMBERS)
        ]

    def predict(self, rows: Sequence[Row]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        data = xgboost.DMatrix(self._matrix(rows), nthread=1)
        scores = np.array([member.predict(data) for member in self._members], dtype=np.float64)
        return scores.mean(axis=0), scores.std(axis=0)

    def _matrix(self, rows: Sequence[Row]) -> NDArray[np.float64]:
        values = np.array([[row.get(name, np.nan) for name in self._names] for row in rows], dtype=np.float64)
        return np.clip(values, -1e30, 1e30)  # XGBoost holds float32 and refuses infinities.
