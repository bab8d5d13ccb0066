"""Evolutionary search over a cost model's ratings: many schedules are bred and rated, and none is measured."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence

from tuner.costmodel import Features, Floats
from tuner.costmodel.encoding import expected_speeds
from tuner.costmodel.ranker import Ranker
from tuner.search.random_search import draw_new
from tuner.search.strategy import Proposal
from tuner.space import Schedule, Space

_CLEAR_LEAD = 1.1
"""An untried favourite is often this much slower than predicted, so with a smaller lead the default stays."""
_LISTED = 600
"""A space this small is rated whole."""
_POPULATION = 80
_GENERATIONS = 4
_PARENTS = 16


def favourite(space: Space, features: Features, ranker: Ranker) -> Proposal:
    """The schedule that a transferred model alone expects to be fastest: the default, unless one is clearly ahead."""
    rate = functools.partial(expected_speeds, space, features, ranker)
    speeds = evolve(space, [space.default], rate, random.Random(0))
    best = max(speeds, key=speeds.__getitem__)
    return Proposal(best, speeds[best]) if speeds[best] > _CLEAR_LEAD else Proposal(space.default, 1.0)


def evolve(
    space: Space, elite: Sequence[Schedule], rate: Callable[[Sequence[Schedule]], Floats], rng: random.Random
) -> dict[Schedule, float]:
    """Every schedule that a few generations turn up, rated."""
    if space.size <= _LISTED:
        every = list(space)
        return dict(zip(every, rate(every).tolist(), strict=True))
    ratings: dict[Schedule, float] = {}
    offspring = [*elite, *space.neighbours(elite[0]), *draw_new(space, elite, _POPULATION // 2, rng)]
    parents = list(elite)
    for _ in range(_GENERATIONS):
        for _ in range(_POPULATION):
            mother, father = rng.choice(parents), rng.choice(parents)
            child = Schedule({name: rng.choice((mother, father))[name] for name in mother})
            offspring.append(mutate(space, child, rng, rate=1.5 / max(len(space.knobs), 1)))
        if fresh := [s for s in dict.fromkeys(offspring) if s not in ratings and space.objection(s) is None]:
            ratings.update(zip(fresh, rate(fresh).tolist(), strict=True))
        parents = sorted(ratings, key=lambda schedule: -ratings[schedule])[:_PARENTS]
        offspring = []
    return ratings


def mutate(space: Space, schedule: Schedule, rng: random.Random, rate: float) -> Schedule:
    """Turn each knob with probability `rate`: mostly one step, sometimes anywhere."""
    changes = {}
    for knob in space.knobs:
        if len(knob.choices) > 1 and rng.random() < rate:
            near = knob.neighbours(schedule[knob.name])
            changes[knob.name] = rng.choice(near if rng.random() < 0.6 else knob.choices)
    return schedule.changed(changes)
