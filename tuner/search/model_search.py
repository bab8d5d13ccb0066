"""The `model` strategy: Bayesian optimisation, in batches, over the candidates that evolution breeds."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from threadpoolctl import ThreadpoolController

from tuner.costmodel import Features, Floats
from tuner.costmodel.encoding import ScheduleEncoder
from tuner.costmodel.model import TaskModel
from tuner.costmodel.ranker import Ranker
from tuner.search.evolution import evolve, mutate
from tuner.search.pairing import pairings
from tuner.search.random_search import LISTED, draw_new, step_rng
from tuner.search.stopping import has_converged
from tuner.search.strategy import Proposal
from tuner.space import Schedule, Space
from tuner.trial import Measurement, Trial, fastest

_TRIALS_TO_LEARN = 6
"""Without a transferred model."""
_TRIALS_TO_PAIR = 24
"""From here on, one trial of a round goes to a portfolio of the best so far."""
_ELITE = 6
_SHORTLIST = 192
_MOST_WAITING = 128
_MOST_DRAWS = 300
"""A large space may hold few different kernels. These draws find none once nearly all have been tried."""
_EXPLORATION_WEIGHT = 2.0
"""The standard deviations that the upper confidence bound adds to a predicted speed."""


@dataclass(frozen=True)
class ModelSearch:
    features: Features
    seed: int
    hints: tuple[Schedule, ...] = ()
    ranker: Ranker | None = None
    may_stop: bool = False
    _encoders: dict[Space, ScheduleEncoder] = field(default_factory=dict, compare=False, repr=False)

    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        rng, own = step_rng(self.seed, history), [trial for trial in history if trial.schedule in space]
        untried = _Untried(space, [trial.schedule for trial in own])
        given = filter(None, map(space.adapt, (space.default, *self.hints)))
        proposals = [Proposal(schedule) for schedule in given if untried.take(schedule)][:count]
        given_count = len(proposals)
        # Portfolios do not breed, unless the user's fixed knobs make every schedule one.
        elite = fastest([trial for trial in own if len(trial.schedule) == len(space.knobs)], _ELITE) or [space.default]

        known = [trial for trial in own if trial.outcome is not None]
        if len(proposals) < count and (self.ranker or len(known) >= _TRIALS_TO_LEARN):
            waiting = [*(trial.schedule for trial in own if trial.outcome is None), *(p.schedule for p in proposals)]
            with _blas().limit(limits=1):
                model = self._fit(space, known)
                bounds = evolve(space, elite, lambda schedules: _upper_confidence_bound(*model.predict(schedules)), rng)
                candidates = untried.first(sorted(bounds, key=lambda each: -bounds[each]), _SHORTLIST)
                if self.may_stop and candidates and has_converged(known, model, candidates):
                    return []
                if len(known) >= _TRIALS_TO_PAIR and count - len(proposals) > 2:
                    paired = untried.first(pairings(space, elite, self.features), _SHORTLIST)
                    proposals += _pick(model, paired, [], 1)
                proposals += _pick(model, candidates, waiting[-_MOST_WAITING:], count - len(proposals))
            for proposal in proposals:
                untried.take(proposal.schedule)
        proposals += _explore(space, elite, untried, count - len(proposals), rng)
        # A knob that the timings cannot judge keeps its default, which is the best guess for other lengths.
        found = [replace(each, schedule=space.simplest(each.schedule)) for each in proposals[given_count:]]
        return proposals[:given_count] + found

    def _fit(self, space: Space, known: Sequence[Trial]) -> TaskModel:
        if space not in self._encoders:
            self._encoders[space] = ScheduleEncoder(space, self.features, self.ranker)
        # Until it is timed, the default stands in as the one known trial: its speed is 1 by definition.
        return TaskModel(self._encoders[space], known or [Trial(space.default, Measurement(1.0))])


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


def _upper_confidence_bound(means: Floats, covariance: Floats) -> Floats:
    bounds: Floats = means + _EXPLORATION_WEIGHT * np.sqrt(covariance.diagonal().clip(0))
    return bounds


def _pick(model: TaskModel, candidates: Sequence[Schedule], waiting: Sequence[Schedule], count: int) -> list[Proposal]:
    """By upper confidence bound. Each waiting trial and each pick lowers the variance of similar schedules."""
    if not candidates:
        return []
    means, covariance = model.predict([*candidates, *waiting])

    def assume_measured(at: int) -> None:
        covariance[:] -= np.outer(covariance[at], covariance[at] / (covariance[at, at] + model.noise))

    for at in range(len(candidates), len(means)):
        assume_measured(at)
    picks: list[int] = []
    for _ in range(min(count, len(candidates))):
        bounds = _upper_confidence_bound(means, covariance)[: len(candidates)]
        bounds[picks] = -math.inf
        picks.append(int(bounds.argmax()))
        assume_measured(picks[-1])
    return [Proposal(candidates[at], float(means[at])) for at in picks]


def _explore(space: Space, elite: list[Schedule], untried: _Untried, count: int, rng: random.Random) -> list[Proposal]:
    """Without a model, variations of what is known to be good teach more than uniform draws, so they come first."""
    variations = (mutate(space, rng.choice(elite), rng, rate=0.5) for _ in range(20 * count))
    found = list(itertools.islice((each for each in variations if each in space and untried.take(each)), count))
    draws = space.size if space.size <= LISTED else _MOST_DRAWS
    while len(found) < count and draws > 0 and (drawn := draw_new(space, untried.seen, count - len(found), rng)):
        found += filter(untried.take, drawn)
        draws -= len(drawn)
    return list(map(Proposal, found))
