"""Search strategies. They keep no state: the same seed and history give the same proposals, in any process."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ragtune import InputError, Workload
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.costmodel import Features, Row
from tuner.costmodel.ranker import Ranker
from tuner.search.random_search import RandomSearch
from tuner.search.strategy import Proposal, Strategy
from tuner.space import Schedule
from tuner.trial import Rates

__all__ = ["STRATEGIES", "Features", "Proposal", "Strategy", "features_of", "get_strategy"]

STRATEGIES = ("model", "random")
_USUAL_BALANCE = 3.0
"""Multiply-adds in the time that a byte takes to read, for a device that has not been measured."""


def get_strategy(
    name: str,
    features: Features,
    seed: int = 0,
    hints: Sequence[Schedule] = (),
    ranker: Ranker | None = None,
    may_stop: bool = False,
) -> Strategy:
    """`random` uses only the seed.

    `hints` are schedules worth trying early, such as a similar workload's best. `ranker` is what was learnt on other
    workloads. With `may_stop`, a strategy proposes nothing once it expects no more gain.
    """
    if name == "model":
        from tuner.search.model_search import ModelSearch  # It loads SciPy, which the API has no use for.

        return ModelSearch(features, seed, tuple(hints), ranker, may_stop)
    if name == "random":
        return RandomSearch(seed)
    raise InputError(f"there is no strategy {name!r}: the choices are {', '.join(STRATEGIES)}")


def features_of(workload: Workload, target: Target, threads: int, rates: Rates | None = None) -> Features:
    """The back end's features over a few batches of the workload, and those of the device's measured rates."""
    backend = get_backend(target.backend)
    sizes = workload.batch_sizes()
    commonest = sorted(sizes, key=lambda size: -sizes[size])[:4]
    batches = [batch for size in commonest for batch in workload.draw(size, 4 // len(commonest), 0)]
    measured = {"peak": rates.multiply_adds / 1e9, "bandwidth": rates.read_bytes / 1e9} if rates else {}
    balance = rates.multiply_adds / rates.read_bytes if rates else _USUAL_BALANCE

    @functools.cache
    def features(schedule: Schedule) -> Row:
        found = backend.features(workload.operator, schedule, target, threads, batches)
        # Below 1, memory is the limit and not arithmetic.
        return found | measured | {f"{name}_roofline": found[name] / balance for name in found if "intensity" in name}

    return features
