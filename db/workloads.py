"""Stored workloads."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from sqlalchemy.orm import Session

import ragtune
from db.engine import insert_if_absent
from db.models import Workload

_QUANTILES = 16


def put(session: Session, workload: ragtune.Workload) -> Workload:
    insert_if_absent(
        session,
        Workload,
        hash=workload.hash,
        operator_hash=workload.operator_hash,
        kind=workload.operator.kind,
        profile=_profile(workload),
        **workload.to_json(),
    )
    return session.get_one(Workload, workload.hash)


def to_json(stored: Workload) -> dict[str, Any]:
    return {"operator": stored.operator, "shapes": stored.shapes}


def distance(one: Workload, other: Workload) -> float:
    """Within one operator: the mean log ratio of their quantiles, plus a quarter of their batch sizes'."""
    sizes, *lengths = map(abs, map(operator.sub, one.profile, other.profile))
    return float(sizes / 4 + sum(lengths) / len(lengths))


def distances(one: Workload, profiles: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """`distance` to each row, for workloads of the same operator."""
    apart = np.abs(profiles - one.profile)
    return np.asarray(apart[:, 0] / 4 + apart[:, 1:].mean(axis=1))


def _profile(workload: ragtune.Workload) -> list[float]:
    size = sum(weight * math.log(size) for size, weight in workload.batch_sizes().items())
    quantiles = workload.quantiles(_QUANTILES)
    return [size, *(math.log1p(length) for name in sorted(quantiles) for length in quantiles[name])]
