"""Stored workloads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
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


def parsed(stored: Workload) -> ragtune.Workload:
    return ragtune.Workload.parse(to_json(stored))


def nearest_first(one: Workload, profiles: Sequence[Sequence[float]] | NDArray[np.float64]) -> list[int]:
    """The places of the profiles, by the mean log ratio of their quantiles plus a quarter of their batch sizes'."""
    if not len(profiles):
        return []
    apart = np.abs(np.asarray(profiles) - one.profile)
    return list(np.argsort(apart[:, 0] / 4 + apart[:, 1:].mean(axis=1), kind="stable").tolist())


def _profile(workload: ragtune.Workload) -> list[float]:
    size = sum(weight * math.log(size) for size, weight in workload.batch_sizes().items())
    quantiles = workload.quantiles(_QUANTILES)
    return [size, *(math.log1p(length) for name in sorted(quantiles) for length in quantiles[name])]
