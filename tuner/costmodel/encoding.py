"""Schedules as numbers: the Gaussian process's inputs, and the speeds that a transferred model expects."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence

import numpy as np

from tuner import portfolio
from tuner.costmodel import Features, Floats, Row, beside_default, matrix_of
from tuner.costmodel.ranker import Ranker
from tuner.space import Schedule, Space

ALL_CYCLES = "log_all_cycles"
"""The feature that a back end with algorithms to choose from must give."""
_SAMPLED = 48
_FARTHEST = 3.0
"""Inputs are clipped at this many standard deviations."""


def expected_speeds(space: Space, features: Features, ranker: Ranker | None, schedules: Sequence[Schedule]) -> Floats:
    """Over the default schedule's: what a schedule's algorithm gains, times what its tiles gain.

    Trees cannot tell how much faster an algorithm is than any that they have seen, so that part is counted.
    """
    default, speeds = space.default, np.ones(len(schedules))
    usual = features(default)
    algorithms = [space.algorithm_of(each) for each in schedules]
    if space.algorithm:
        cycles = [features(default.changed(each))[ALL_CYCLES] for each in algorithms]
        speeds = np.exp2(usual[ALL_CYCLES] - np.array(cycles))
    if ranker:
        tiles = map(functools.partial(_with_default_algorithm, space), schedules)
        scores = ranker.scores([beside_default(row, usual) for row in (usual, *map(features, tiles))])
        speeds *= np.exp(scores[1:] - scores[0])
    return speeds


def _with_default_algorithm(space: Space, schedule: Schedule) -> Schedule:
    tiles = {name: schedule[name] for name in schedule if name.removeprefix(portfolio.PREFIX) not in space.algorithm}
    return space.default.changed(tiles)


class ScheduleEncoder:
    """Inputs are standardised over a sample of the space. Each schedule is worked out once."""

    def __init__(self, space: Space, features: Features, ranker: Ranker | None) -> None:
        self._space, self._features, self._ranker = space, features, ranker
        rng = random.Random(0)
        sample = [self._row(each) for each in (space.default, *(space.sample(rng) for _ in range(_SAMPLED)))]
        names = sorted({name for row in sample for name in row})
        values = np.arcsinh(np.nan_to_num(matrix_of(sample, names)))
        varies = values.std(axis=0) > 1e-6
        self._names = [name for name, kept in zip(names, varies, strict=True) if kept]
        self._means, self._deviations = values.mean(axis=0)[varies], values.std(axis=0)[varies]
        self._known: dict[Schedule, Floats] = {}

    def __call__(self, schedules: Sequence[Schedule]) -> tuple[Floats, Floats]:
        """The inputs, and the expected speeds."""
        if new := [schedule for schedule in schedules if schedule not in self._known]:
            values = np.arcsinh(np.nan_to_num(matrix_of([self._row(schedule) for schedule in new], self._names)))
            inputs = np.clip((values - self._means) / self._deviations, -_FARTHEST, _FARTHEST)
            expected = expected_speeds(self._space, self._features, self._ranker, new)
            self._known.update(zip(new, np.column_stack([inputs, expected]), strict=True))
        table = np.array([self._known[schedule] for schedule in schedules])
        return table[:, :-1], table[:, -1]

    def _row(self, schedule: Schedule) -> Row:
        """With the knobs themselves, which cover whatever the back end's features miss."""
        row = dict(self._features(schedule))
        for knob in self._space.knobs:
            value = schedule[knob.name]
            if all(isinstance(choice, int) for choice in knob.choices):
                row[f"knob.{knob.name}"] = float(value)
            else:
                row.update({f"knob.{knob.name}={choice}": float(choice == value) for choice in knob.choices})
        return row
