"""The schedule that the cost model expects to be fastest, for a workload that was never tuned."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import workloads
from db.models import Workload
from ragtune.runtime.target import Target
from service.cache import LruCache
from service.costmodels.current import ranker_of, rates_of
from tuner.backends import get_backend
from tuner.search import Proposal, features_of
from tuner.search.evolution import favourite

_predictions = LruCache[Proposal](1000)


def predict(session: Session, stored: Workload, target: Target, threads: int) -> Proposal | None:
    """None if the back end has no model yet. The first call for a workload takes most of a second."""
    ranker, rates = ranker_of(session, target.backend), rates_of(session, target.device_class)
    if ranker is None:
        return None

    def choose() -> Proposal:
        workload = workloads.parsed(stored)
        space = get_backend(target.backend).space(workload.operator, target, threads)
        return favourite(space, features_of(workload, target, threads, rates), ranker)

    return _predictions.get((stored.hash, target, threads, rates, ranker.digest), choose)
