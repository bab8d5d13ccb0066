"""Search strategies. They keep no state: the same seed and history give the same proposals, in any process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ragtune.errors import InputError
from tuner.backends import get_backend
from tuner.space import Schedule, Space
from tuner.trial import Trial

if TYPE_CHECKING:
    from ragtune import Workload
    from ragtune.runtime.target import Target

STRATEGIES = ("model", "random")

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


def get_strategy(name: str, features: Features, seed: int = 0, hints: Sequence[Schedule] = ()) -> Strategy:
    """`hints` are schedules worth trying early, such as a similar workload's best. Illegal ones are dropped.

    Only `model` loads XGBoost, and only when it proposes.
    """
    if name == "model":
        from tuner.search.evolution import Evolution

        return Evolution(features, seed, tuple(hints))
    if name == "random":
        from tuner.search.random_search import RandomSearch

        return RandomSearch(seed)
    raise InputError(f"there is no strategy {name!r}: the choices are {', '.join(STRATEGIES)}")


def features_of(workload: Workload, target: Target, threads: int) -> Features:
    """The back end's features over a few batches of the workload."""
    backend = get_backend(target.backend)
    sizes = workload.batch_sizes()
    commonest = sorted(sizes, key=lambda size: -sizes[size])[:4]
    batches = [batch for size in commonest for batch in workload.draw(size, 4 // len(commonest), 0)]
    return functools.cache(lambda schedule: backend.features(workload.operator, schedule, target, threads, batches))
