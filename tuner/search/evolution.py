"""Evolutionary search: breed many schedules, let the cost model rate them, and measure only the most promising."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import ThreadpoolController

from tuner import cores
from tuner.costmodel.model import Describer, TaskModel
from tuner.costmodel.process import Array
from tuner.costmodel.ranker import Ranker
from tuner.search import Features, Proposal
from tuner.search.pairing import pairings
from tuner.search.random_search import draw_new, step_rng
from tuner.search.stopping import is_spent
from tuner.space import Schedule, Space
from tuner.trial import Measurement, Trial, fastest

_TRIALS_TO_LEARN = 6
"""Without a transferred model."""
_TRIALS_TO_PAIR = 24
"""From here on, one trial of a round goes to a portfolio of the best so far."""
_CLEAR_LEAD = 1.1
"""An untried favourite is often this much slower than predicted, so with a smaller lead the default stays."""
_LISTED = 600
"""A space this small is rated whole."""
_ELITE = 6
_POPULATION = 80
_GENERATIONS = 4
_PARENTS = 16
_SHORTLIST = 192
_MOST_WAITING = 128
_BOLDNESS = 2.0
"""How many standard deviations of doubt count towards a candidate's promise."""


@dataclass(frozen=True)
class Evolution:
    features: Features
    seed: int
    hints: tuple[Schedule, ...] = ()
    ranker: Ranker | None = None
    may_stop: bool = False
    _describers: dict[Space, Describer] = field(default_factory=dict, compare=False, repr=False)

    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        rng, own = step_rng(self.seed, history), [trial for trial in history if trial.schedule in space]
        untried = _Untried(space, [trial.schedule for trial in own])
        given = filter(None, map(space.adapt, (space.default, *self.hints)))
        proposals = [Proposal(schedule) for schedule in given if untried.take(schedule)][:count]
        # Portfolios do not breed, unless the user's fixed knobs make every schedule one.
        elite = fastest([trial for trial in own if len(trial.schedule) == len(space.knobs)], _ELITE) or [space.default]

        known = [trial for trial in own if trial.outcome is not None]
        if len(proposals) < count and (self.ranker or len(known) >= _TRIALS_TO_LEARN):
            waiting = [*(trial.schedule for trial in own if trial.outcome is None), *(p.schedule for p in proposals)]
            with cores.spare(), _blas().limit(limits=1):
                if space not in self._describers:
                    self._describers[space] = Describer(space, self.features, self.ranker)
                # Until it is timed, the default stands in as the one known trial: its speed is 1 by definition.
                model = TaskModel(self._describers[space], known or [Trial(space.default, Measurement(1.0))])
                promise = _evolve(space, elite, lambda schedules: _promise(*model.predict(schedules)), rng)
                candidates = untried.first(sorted(promise, key=lambda each: -promise[each]), _SHORTLIST)
                if self.may_stop and candidates and is_spent(known, model, candidates):
                    return []
                if len(known) >= _TRIALS_TO_PAIR and count - len(proposals) > 2:
                    paired = untried.first(pairings(space, elite, self.features), _SHORTLIST)
                    proposals += _pick(model, paired, [], 1)
                proposals += _pick(model, candidates, waiting[-_MOST_WAITING:], count - len(proposals))
            for proposal in proposals:
                untried.take(proposal.schedule)

        # Without a model, variations of what is known to be good teach more than uniform draws.
        for _ in range(20 * count):
            if len(proposals) < count:
                schedule = _mutate(space, rng.choice(elite), rng, rate=0.5)
                proposals += [Proposal(schedule)] if schedule in space and untried.take(schedule) else []
        while len(proposals) < count and (drawn := draw_new(space, untried.seen, count - len(proposals), rng)):
            proposals += [Proposal(schedule) for schedule in drawn if untried.take(schedule)]
        return proposals


def favourite(space: Space, features: Features, ranker: Ranker) -> Proposal:
    """The schedule that a transferred model alone expects to be fastest: the default, unless one is clearly ahead."""
    describe = Describer(space, features, ranker)
    speeds = _evolve(space, [space.default], lambda schedules: describe(schedules)[1], random.Random(0))
    best = max(speeds, key=speeds.__getitem__)
    return Proposal(best, speeds[best]) if speeds[best] > _CLEAR_LEAD else Proposal(space.default, 1.0)


class _Untried:
    """A schedule counts as tried if one that compiles to the same code is."""

    def __init__(self, space: Space, tried: Sequence[Schedule]) -> None:
        self.seen, self._key = set(tried), space.code_key
        self._codes = set(map(self._key, self.seen))

    def take(self, schedule: Schedule) -> bool:
        """Whether it was untried until now."""
        before = len(self._codes)
        self.seen.add(schedule)
        self._codes.add(self._key(schedule))
        return len(self._codes) > before

    def first(self, schedules: Sequence[Schedule], count: int) -> list[Schedule]:
        found: dict[object, Schedule] = {}
        for schedule in schedules:
            if len(found) < count and (code := self._key(schedule)) not in self._codes:
                found.setdefault(code, schedule)
        return list(found.values())


@functools.cache
def _blas() -> ThreadpoolController:
    """To keep BLAS to the one core that is ours. Others may be timing."""
    return ThreadpoolController()


def _promise(means: Array, covariance: Array) -> Array:
    promise: Array = means + _BOLDNESS * np.sqrt(covariance.diagonal().clip(0))
    return promise


def _evolve(
    space: Space, elite: Sequence[Schedule], rate: Callable[[Sequence[Schedule]], Array], rng: random.Random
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
            offspring.append(_mutate(space, child, rng, rate=1.5 / max(len(space.knobs), 1)))
        if fresh := [s for s in dict.fromkeys(offspring) if s not in ratings and space.objection(s) is None]:
            ratings.update(zip(fresh, rate(fresh).tolist(), strict=True))
        parents = sorted(ratings, key=lambda schedule: -ratings[schedule])[:_PARENTS]
        offspring = []
    return ratings


def _mutate(space: Space, schedule: Schedule, rng: random.Random, rate: float) -> Schedule:
    """Turn each knob with probability `rate`: mostly one step, sometimes anywhere."""
    changes = {}
    for knob in space.knobs:
        if len(knob.choices) > 1 and rng.random() < rate:
            near = knob.neighbours(schedule[knob.name])
            changes[knob.name] = rng.choice(near if rng.random() < 0.6 else knob.choices)
    return schedule.changed(changes)


def _pick(model: TaskModel, candidates: Sequence[Schedule], waiting: Sequence[Schedule], count: int) -> list[Proposal]:
    """The most promising. Each pick, and each waiting trial, will settle the doubt about those like it."""
    if not candidates:
        return []
    means, covariance = model.predict([*candidates, *waiting])
    picks: list[int] = []
    for turn in range(len(waiting) + min(count, len(candidates))):
        at = len(candidates) + turn
        if turn >= len(waiting):
            promise = _promise(means, covariance)[: len(candidates)]
            promise[picks] = -math.inf
            picks.append(at := int(promise.argmax()))
        covariance -= np.outer(covariance[at], covariance[at] / (covariance[at, at] + model.noise))
    return [Proposal(candidates[at], float(means[at])) for at in picks]
