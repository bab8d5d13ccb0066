"""Search strategies. They keep no state: the same seed and history give the same proposals, in any process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ragtune.errors import InputError
from tuner.backends import get_backend
from tuner.space import Schedule, Space
from tuner.trial import Rates, Trial

if TYPE_CHECKING:
    from ragtune import Workload
    from ragtune.runtime.target import Target
    from tuner.costmodel.ranker import Ranker

STRATEGIES = ("model", "random")
_USUAL_BALANCE = 3.0
"""Multiply-adds in the time that a byte takes to read, for a device that has not been measured."""

Features = Callable[[Schedule], Mapping[str, float]]


@dataclass(frozen=True)
class Proposal:
    schedule: Schedule
    predicted: float | None = None
    """The cost model's score, if a model chose it: the default's time over this time, so higher is better."""


class Strategy(Protocol):
    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        """Up to `count` legal schedules that are not in `history`; none once the space is used up.

        The default comes first if it has not been tried. `history` holds this job's trials, waiting ones among
        them, and any that earlier jobs stored for the same workload, device class, threads and generator.
        """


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
        from tuner.search.evolution import Evolution

        return Evolution(features, seed, tuple(hints), ranker, may_stop)
    if name == "random":
        from tuner.search.random_search import RandomSearch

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
    def features(schedule: Schedule) -> Mapping[str, float]:
        found = backend.features(workload.operator, schedule, target, threads, batches)
        # Below 1, memory is the limit and not arithmetic.
        return found | measured | {f"{name}_roofline": found[name] / balance for name in found if "intensity" in name}

    return features
