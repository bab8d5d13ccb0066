"""A model that was trained on other workloads, read from XGBoost's JSON.

The trees are walked with NumPy, so that a process that only predicts, as the API does, never loads XGBoost.
"""

from __future__ import annotations

import functools
import gzip
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.costmodel import Floats, Row, matrix_of

PRIORS = Path(__file__).parent / "priors"


class Ranker:
    """Within one workload, the difference of two scores is the logarithm of a predicted speed-up.

    Features are found by name, so a model outlives a change to them: one that is gone counts as missing, and a new one
    is ignored. With none left, every schedule gets the same score.
    """

    def __init__(self, saved: bytes) -> None:
        self.saved = saved
        """What `xgboost.Booster.save_raw("json")` gave, gzipped."""
        self.digest = hashlib.sha256(saved).hexdigest()[:16]
        learner = json.loads(gzip.decompress(saved))["learner"]
        self.names: list[str] = learner["feature_names"]
        self.notes: dict[str, Any] = json.loads(learner["attributes"].get("notes", "{}"))
        trees = learner["gradient_booster"]["model"]["trees"]
        sizes = [len(tree["left_children"]) for tree in trees]
        self._roots = np.cumsum([0, *sizes[:-1]])

        def joined(field: str) -> NDArray[Any]:
            return np.concatenate([tree[field] for tree in trees])

        self._is_leaf = joined("left_children") < 0
        self._left, self._right = (
            np.where(self._is_leaf, np.arange(sum(sizes)), joined(side) + np.repeat(self._roots, sizes))
            for side in ("left_children", "right_children")
        )
        self._columns, self._missing_go_left = joined("split_indices"), joined("default_left").astype(bool)
        self._values = joined("split_conditions").astype(np.float32)  # A leaf holds its score there.

    def scores(self, rows: Sequence[Row]) -> Floats:
        matrix = matrix_of(rows, self.names).astype(np.float32)
        nodes = np.tile(self._roots, (len(rows), 1))
        while not self._is_leaf[nodes].all():
            seen = np.take_along_axis(matrix, self._columns[nodes], axis=1)
            left = np.where(np.isnan(seen), self._missing_go_left[nodes], seen < self._values[nodes])
            nodes = np.where(left, self._left[nodes], self._right[nodes])
        scores: Floats = self._values[nodes].sum(axis=1, dtype=np.float64)
        return scores


@functools.cache
def prior(backend: str) -> Ranker | None:
    """The model that ships for this back end, if one does."""
    path = PRIORS / f"{backend}.json.gz"
    return Ranker(path.read_bytes()) if path.is_file() else None
