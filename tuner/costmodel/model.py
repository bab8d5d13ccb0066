"""The cost model of one task: what was learnt on other workloads, corrected by the task's own trials."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tuner.costmodel import Floats, score
from tuner.costmodel.encoding import ScheduleEncoder
from tuner.costmodel.gaussian_process import GaussianProcess
from tuner.space import Schedule
from tuner.trial import Trial

_MOST_TRIALS = 192


class TaskModel:
    def __init__(self, encode: ScheduleEncoder, known: Sequence[Trial]) -> None:
        """Of very many trials, it learns from the fastest and from an even sample of the rest."""
        ranked = sorted(((score(t.outcome), t.schedule) for t in known if t.outcome), key=lambda pair: -pair[0])
        if len(ranked) > _MOST_TRIALS:
            half = _MOST_TRIALS // 2
            ranked = ranked[:half] + ranked[half :: len(ranked) // half + 1]
        speeds, schedules = zip(*ranked, strict=True)
        self._encode, self._process = encode, GaussianProcess(*encode(schedules), np.array(speeds))
        self.noise = self._process.noise
        self.best = float(self.predict(schedules[:8])[0].max())
        """The speed of the best trial, less its luck."""

    def predict(self, schedules: Sequence[Schedule]) -> tuple[Floats, Floats]:
        """Each schedule's speed over the default's, and the covariance of those."""
        return self._process.posterior(*self._encode(schedules))
