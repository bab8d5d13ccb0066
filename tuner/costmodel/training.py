"""Training a `Ranker` on many workloads. This is the only way into XGBoost."""

from __future__ import annotations

import gzip
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from tuner.costmodel import Examples, matrix_of
from tuner.costmodel.ranker import Ranker

_TREES = 200
_MORE_TREES = 80
_SLOWEST = 0.35
"""Of the best's speed. A failure counts as this too: how bad a bad schedule is does not matter."""
_PARAMETERS = {
    "tree_method": "hist",
    "max_bin": 64,
    "max_depth": 5,
    "eta": 0.08,
    "min_child_weight": 4,
    "subsample": 0.7,
    "colsample_bynode": 0.25,
    "base_score": 0.0,
    "nthread": 1,  # Other cores may be timing.
    "verbosity": 0,
}


def train(workloads: Sequence[Examples], base: Ranker | None = None, notes: Mapping[str, Any] | None = None) -> Ranker:
    """With a `base`, its trees are kept and more are added, so that what it knows needs no data to be kept.

    The loss is pairwise: over the pairs of one workload, the squared error of the difference in log speed. That comes
    to each trial's error less its workload's mean error, so times of different workloads are never compared.
    """
    rows = [row for each in workloads for row in each.rows]
    inherited = base.names if base else []
    names = inherited + sorted({name for row in rows for name in row}.difference(inherited))
    groups = np.repeat(np.arange(len(workloads)), [len(each.rows) for each in workloads])
    speeds = np.concatenate([each.speeds / each.speeds.max() for each in workloads])
    shares = np.maximum(speeds, _SLOWEST)
    # What matters most is the order of the fast ones, and what fails. A long job must not drown the short ones.
    weights = np.where(speeds > 0, shares**2, 1) * np.minimum(1, 256 / np.bincount(groups))[groups]

    def pairwise(scores: NDArray[Any], _: xgboost.DMatrix) -> tuple[NDArray[Any], NDArray[Any]]:
        errors = scores - np.log(shares)
        means = np.bincount(groups, weights * errors) / np.bincount(groups, weights)
        return weights * (errors - means[groups]), weights

    data = xgboost.DMatrix(matrix_of(rows, names), feature_names=names, nthread=1)
    start = _widened(base, names) if base else None
    booster = xgboost.train(_PARAMETERS, data, _MORE_TREES if base else _TREES, obj=pairwise, xgb_model=start)
    booster.set_attr(notes=json.dumps(notes or {}))
    return Ranker(gzip.compress(booster.save_raw("json"), mtime=0))


def _widened(base: Ranker, names: Sequence[str]) -> bytearray:
    """Its saved form, with columns for features that are newer than it is, so that more trees can use them."""
    model = json.loads(gzip.decompress(base.saved))
    model["learner"]["feature_names"] = names
    model["learner"]["learner_model_param"]["num_feature"] = str(len(names))
    return bytearray(json.dumps(model).encode())
