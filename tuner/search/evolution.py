"""Evolutionary search: breed many schedules, let the cost model rank them, and measure only its favourites."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner import cores
from tuner.costmodel import CostModel, Row, knob_features, score
from tuner.search import Features, Proposal
from tuner.search.pairing import pairings
from tuner.search.random_search import draw_new, step_rng
from tuner.space import Schedule, Space
from tuner.trial import Trial, fastest

_TRIALS_TO_LEARN = 6
_TRIALS_TO_PAIR = 24
"""From here on, one trial of a round goes to a portfolio of the best so far."""
_ELITE = 6
_POPULATION = 80
_GENERATIONS = 3
_PARENTS = 16
_EXPLORED_SHARE = 0.125
"""Of a round, chosen without the model, so that its blind spots get measured too."""
_LIKENESS_PENALTY = 0.02
"""What a candidate loses for each pick of the same round that is one knob away."""


@dataclass(frozen=True)
class _Rating:
    predicted: float
    promise: float
    """The prediction, plus the model's doubt."""


@dataclass(frozen=True)
class Evolution:
    features: Features
    seed: int
    hints: tuple[Schedule, ...] = ()

    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        rng = step_rng(self.seed, history)
        tried = {trial.schedule for trial in history}
        given = [s for s in dict.fromkeys((space.default, *self.hints)) if s in space and s not in tried][:count]
        proposals = [Proposal(schedule) for schedule in given]
        tried.update(given)
        # Portfolios do not breed, unless the user's fixed knobs make every schedule one.
        plain = [trial for trial in history if trial.schedule in space and len(trial.schedule) == len(space.knobs)]
        elite = fastest(plain, _ELITE) or [space.default]

        known = [trial for trial in history if trial.outcome is not None and trial.schedule in space]
        if len(known) >= _TRIALS_TO_LEARN and len(proposals) < count:
            explored = int(count * _EXPLORED_SHARE + rng.random())
            with cores.spare():
                rate = self._rater(space, known, rng)
                ratings = _evolve(space, elite, tried, rate, rng)
                settled = len(known) >= _TRIALS_TO_PAIR and count - len(proposals) > 2
                paired = [s for s in pairings(space, elite, self.features) if s not in tried] if settled else []
                proposals += _pick(rate(paired), 1) if paired else []
            proposals += _pick(ratings, count - len(proposals) - explored)
            tried.update(proposal.schedule for proposal in proposals)

        # Without a model, variations of what is known to be good teach more than uniform draws.
        for _ in range(20 * count):
            if len(proposals) < count:
                schedule = _mutate(space, rng.choice(elite), rng, rate=0.5)
                if schedule not in tried and schedule in space:
                    tried.add(schedule)
                    proposals.append(Proposal(schedule))
        return proposals + [Proposal(schedule) for schedule in draw_new(space, tried, count - len(proposals), rng)]

    def _rater(
        self, space: Space, known: Sequence[Trial], rng: random.Random
    ) -> Callable[[Sequence[Schedule]], dict[Schedule, _Rating]]:
        from tuner.costmodel.boosted import BoostedTrees

        def row(schedule: Schedule) -> Row:
            return {**self.features(schedule), **knob_features(space, schedule)}

        model: CostModel = BoostedTrees(
            [row(trial.schedule) for trial in known],
            [score(trial.outcome) for trial in known if trial.outcome is not None],
            rng.getrandbits(30),
        )

        def rate(schedules: Sequence[Schedule]) -> dict[Schedule, _Rating]:
            means, doubts = model.predict([row(schedule) for schedule in schedules])
            return {
                schedule: _Rating(float(mean), float(mean + doubt))
                for schedule, mean, doubt in zip(schedules, means, doubts, strict=True)
            }

        return rate


def _evolve(
    space: Space,
    elite: Sequence[Schedule],
    tried: set[Schedule],
    rate: Callable[[Sequence[Schedule]], dict[Schedule, _Rating]],
    rng: random.Random,
) -> dict[Schedule, _Rating]:
    """Every untried schedule that a few generations turn up, rated."""
    ratings: dict[Schedule, _Rating] = {}
    offspring = [*elite, *space.neighbours(elite[0]), *draw_new(space, tried, _POPULATION // 2, rng)]
    parents = list(elite)
    for _ in range(_GENERATIONS):
        for _ in range(_POPULATION):
            mother, father = rng.choice(parents), rng.choice(parents)
            child = Schedule({name: rng.choice((mother, father))[name] for name in mother})
            offspring.append(_mutate(space, child, rng, rate=1 / max(len(space.knobs), 1)))
        fresh = [s for s in dict.fromkeys(offspring) if s not in ratings and space.objection(s) is None]
        if fresh:
            ratings.update(rate(fresh))
        parents = sorted(ratings, key=lambda schedule: -ratings[schedule].promise)[:_PARENTS]
        offspring = []
    return {schedule: rating for schedule, rating in ratings.items() if schedule not in tried}


def _mutate(space: Space, schedule: Schedule, rng: random.Random, rate: float) -> Schedule:
    """Turn each knob with probability `rate`: mostly one step, sometimes anywhere."""
    changes = {}
    for knob in space.knobs:
        if len(knob.choices) > 1 and rng.random() < rate:
            near = knob.neighbours(schedule[knob.name])
            changes[knob.name] = rng.choice(near if rng.random() < 0.6 else knob.choices)
    return schedule.changed(changes)


def _pick(ratings: dict[Schedule, _Rating], count: int) -> list[Proposal]:
    """The most promising, spread out: trees rate whole regions alike, and near twins would waste a round."""
    promise = {schedule: rating.promise for schedule, rating in ratings.items()}
    picks: list[Proposal] = []
    while promise and len(picks) < count:
        best = max(promise, key=promise.__getitem__)
        picks.append(Proposal(best, ratings[best].predicted))
        del promise[best]
        for schedule in promise:
            distance = sum(schedule.get(name) != best[name] for name in best)
            promise[schedule] -= _LIKENESS_PENALTY * math.pow(0.5, distance - 1)
    return picks
