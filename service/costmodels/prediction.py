"""The schedule that the cost model expects to be fastest, for a workload that was never tuned."""

from __future__ import annotations

from sqlalchemy.orm import Session

import ragtune
from db import workloads
from db.models import Workload
from ragtune.runtime.target import Target
from service.costmodels.current import ranker_of, rates_of
from tuner.backends import get_backend
from tuner.search import Proposal, features_of
from tuner.search.evolution import favourite

_MOST_REMEMBERED = 1000
_predicted: dict[object, Proposal] = {}


def predict(session: Session, stored: Workload, target: Target, threads: int) -> Proposal | None:
    """None if the back end has no model yet. The first call for a workload takes most of a second."""
    ranker, rates = ranker_of(session, target.backend), rates_of(session, target.device_class)
    if ranker is None or stored.kind == "model":
        return None
    key = stored.hash, target, threads, rates, ranker.digest
    if (found := _predicted.get(key)) is None:
        workload = ragtune.Workload.parse(workloads.to_json(stored))
        space = get_backend(target.backend).space(workload.operator, target, threads)
        found = favourite(space, features_of(workload, target, threads, rates), ranker)
        if len(_predicted) >= _MOST_REMEMBERED:
            _predicted.clear()
        _predicted[key] = found
    return found
