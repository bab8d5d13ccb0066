"""Replaying strategies against recordings. A strategy may choose only among a recording's schedules."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.replay.recording import Recording
from benchmarks.rounds import run_rounds
from service.jobs.planning import ROUND_SIZE
from tuner.costmodel.ranker import Ranker
from tuner.search import Strategy, get_strategy
from tuner.space import Schedule, Space
from tuner.trial import Measurement, Trial

TRIALS = 64


@dataclass(frozen=True, eq=False)
class RecordedSpace(Space):
    schedules: tuple[Schedule, ...] = ()

    __hash__ = object.__hash__

    @property
    def size(self) -> int:
        return len(self.schedules)

    def __contains__(self, schedule: Schedule) -> bool:
        return self.objection(schedule) is None

    def __iter__(self) -> Iterator[Schedule]:
        return iter(self.schedules)

    def sample(self, rng: random.Random) -> Schedule:
        return rng.choice(self.schedules)


def space_of(recording: Recording) -> RecordedSpace:
    whole = recording.space
    codes: dict[object, int] = {}
    numbers = {schedule: codes.setdefault(whole.code_key(schedule), len(codes)) for schedule in recording.times}
    return RecordedSpace(
        whole.knobs,
        lambda schedule: None if schedule in numbers else "it was not recorded",
        code_key=numbers.__getitem__,
        algorithm=whole.algorithm,
        schedules=tuple(recording.times),
    )


def regrets(recording: Recording, tried: Sequence[Schedule]) -> np.ndarray:
    """After each trial, how much longer than the best recorded schedule the best one tried so far takes."""
    times = np.minimum.accumulate([recording.times[schedule] for schedule in tried])
    return times / min(recording.times.values()) - 1


def search(recording: Recording, space: Space, strategy: Strategy, seed: int, trials: int = TRIALS) -> list[Trial]:
    return run_rounds(strategy, space, lambda schedule: recording.outcome(schedule, seed), trials)


def model_runs(recording: Recording, ranker: Ranker | None, seeds: int, trials: int = TRIALS) -> list[list[Trial]]:
    space = space_of(recording)
    strategy = get_strategy("model", recording.features, ranker=ranker)
    return [search(recording, space, replace(strategy, seed=seed), seed, trials) for seed in range(seeds)]


def stopped(recording: Recording, ranker: Ranker, runs: Sequence[list[Trial]]) -> list[list[Trial]]:
    """Each of `model_runs`, as far as it would have gone with leave to stop."""
    space, strategy = space_of(recording), get_strategy("model", recording.features, ranker=ranker, may_stop=True)
    ends = range(1 + 4 * ROUND_SIZE, TRIALS, ROUND_SIZE)
    return [next((run[:end] for end in ends if not strategy.propose(space, run[:end], 1)), run) for run in runs]


def random_runs(recording: Recording, seeds: int) -> list[list[Trial]]:
    """Through the whole recording, to see how many trials it needs."""
    space, count = space_of(recording), len(recording.times)
    orders = (get_strategy("random", recording.features, seed).propose(space, [], count) for seed in range(seeds))
    return [
        [Trial(each.schedule, recording.outcome(each.schedule, seed)) for each in order]
        for seed, order in enumerate(orders)
    ]


def tpe_runs(recording: Recording, seeds: int) -> list[list[Trial]]:
    return [_tpe_run(recording, seed) for seed in range(seeds)]


def _tpe_run(recording: Recording, seed: int) -> list[Trial]:
    """Optuna's TPE, asked for one trial at a time. It gets the nearest untried schedule that is recorded."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    knobs, schedules = space_of(recording).knobs, list(recording.times)
    places = np.array([[knob.choices.index(schedule[knob.name]) for knob in knobs] for schedule in schedules])
    ordered = np.array([type(knob.default) is int for knob in knobs])
    spans = np.array([len(knob.choices) - 1 for knob in knobs])
    kinds = {
        knob.name: optuna.distributions.IntDistribution(0, int(span))
        if is_ordered
        else optuna.distributions.CategoricalDistribution(range(span + 1))
        for knob, is_ordered, span in zip(knobs, ordered, spans, strict=True)
    }
    study, history, at = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), [], 0
    used = np.zeros(len(schedules))
    while True:
        used[at], outcome = np.inf, recording.outcome(schedules[at], seed)
        history.append(Trial(schedules[at], outcome))
        if len(history) == TRIALS:
            return history
        value = outcome.relative if isinstance(outcome, Measurement) else 100.0
        params = dict(zip(kinds, places[at].tolist(), strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=kinds, value=value))
        asked = study.ask(kinds)
        study.tell(asked, state=optuna.trial.TrialState.FAIL)
        gaps = np.abs(places - [asked.params[name] for name in kinds])
        at = int((np.where(ordered, gaps / spans, gaps > 0).sum(axis=1) + used).argmin())
