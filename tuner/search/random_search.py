"""Uniform sampling: the yardstick for every other strategy."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tuner.search.strategy import Proposal
from tuner.space import Schedule, Space
from tuner.trial import Trial

LISTED = 2048
"""A space this small is listed whole, so that its last untried schedules are found."""


@dataclass(frozen=True)
class RandomSearch:
    seed: int

    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        tried = {trial.schedule for trial in history}
        first = [] if space.default in tried else [space.default]
        drawn = draw_new(space, tried | {space.default}, count, step_rng(self.seed, history))
        return [Proposal(schedule) for schedule in (first + drawn)[:count]]


def step_rng(seed: int, history: Sequence[Trial]) -> random.Random:
    return random.Random(f"{seed}/{len(history)}")


def draw_new(space: Space, tried: Collection[Schedule], count: int, rng: random.Random) -> list[Schedule]:
    """Up to `count` different legal schedules outside `tried`."""
    drawn: dict[Schedule, None] = {}
    repeats = 0
    while len(drawn) < count and repeats < 50:
        schedule = space.sample(rng)
        if schedule in tried or schedule in drawn:
            repeats += 1
        else:
            drawn[schedule], repeats = None, 0
    if len(drawn) < count and space.size <= LISTED:
        left = [schedule for schedule in space if schedule not in tried and schedule not in drawn]
        drawn.update(dict.fromkeys(rng.sample(left, min(count - len(drawn), len(left)))))
    return list(drawn)
