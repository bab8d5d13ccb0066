"""The cost model of one task: what was learnt on other workloads, corrected by the task's own trials."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence

import numpy as np

from tuner.costmodel import Row, beside_default, knob_features, matrix_of, score
from tuner.costmodel.process import Array, Process
from tuner.costmodel.ranker import Ranker
from tuner.space import Schedule, Space
from tuner.trial import Trial

_SAMPLED = 48
_MOST_TRIALS = 192
_FARTHEST = 3.0


class Describer:
    """Schedules as the model's inputs and transferred speeds. Each is worked out once."""

    def __init__(self, space: Space, features: Callable[[Schedule], Row], ranker: Ranker | None) -> None:
        self._space, self._features, self.ranker = space, features, ranker
        self._default = features(space.default)
        self._default_score = ranker.scores([beside_default(self._default, self._default)])[0] if ranker else 0.0
        rng = random.Random(0)
        sample = [self._row(each) for each in (space.default, *(space.sample(rng) for _ in range(_SAMPLED)))]
        names = sorted({name for row in sample for name in row})
        values = np.arcsinh(np.nan_to_num(matrix_of(sample, names)))
        varies = values.std(axis=0) > 1e-6
        self._names = [name for name, kept in zip(names, varies, strict=True) if kept]
        self._means, self._spreads = values.mean(axis=0)[varies], values.std(axis=0)[varies]
        self._known: dict[Schedule, Array] = {}

    def __call__(self, schedules: Sequence[Schedule]) -> tuple[Array, Array]:
        if new := [schedule for schedule in schedules if schedule not in self._known]:
            values = np.arcsinh(np.nan_to_num(matrix_of([self._row(schedule) for schedule in new], self._names)))
            inputs = np.clip((values - self._means) / self._spreads, -_FARTHEST, _FARTHEST)
            expected = np.ones(len(new))
            if self.ranker:
                scores = self.ranker.scores([beside_default(self._features(each), self._default) for each in new])
                expected = np.exp(scores - self._default_score)
            self._known.update(zip(new, np.column_stack([inputs, expected]), strict=True))
        table = np.array([self._known[schedule] for schedule in schedules])
        return table[:, :-1], table[:, -1]

    def _row(self, schedule: Schedule) -> Row:
        return {**self._features(schedule), **knob_features(self._space, schedule)}


class TaskModel:
    def __init__(self, describe: Describer, known: Sequence[Trial]) -> None:
        """Of very many trials, it learns from the fastest and from an even sample of the rest."""
        ranked = sorted(((score(t.outcome), t.schedule) for t in known if t.outcome), key=lambda pair: -pair[0])
        if len(ranked) > _MOST_TRIALS:
            half = _MOST_TRIALS // 2
            ranked = ranked[:half] + ranked[half :: len(ranked) // half + 1]
        speeds, schedules = zip(*ranked, strict=True)
        self._describe, self._process = describe, Process(*describe(schedules), np.array(speeds))
        self.noise = self._process.noise
        self.best = float(self.predict(schedules[:8])[0].max())
        """The speed of the best trial, less its luck."""

    def predict(self, schedules: Sequence[Schedule]) -> tuple[Array, Array]:
        """Each schedule's speed over the default's, and the covariance of those."""
        return self._process.posterior(*self._describe(schedules))
