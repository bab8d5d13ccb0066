"""Stored trials as examples to learn from."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np
from sqlalchemy.orm import Session

from db import costmodels, workloads
from db.models import Task
from ragtune import Workload
from ragtune.runtime.target import Target
from service.costmodels.current import rates_of
from service.policies import task_policy
from tuner.backends import get_backend
from tuner.costmodel import Examples, beside_default
from tuner.search import features_of
from tuner.space import Schedule
from tuner.trial import Rates

FEWEST_TRIALS = 12
"""Of a workload, for their order to mean anything."""
_MOST_READ = 4000
_MOST_TRIALS = 256


@dataclass(frozen=True)
class TrainingData:
    """What the database knows of one workload on one class. Its features are worked out outside the transaction."""

    workload: Workload
    target: Target
    threads: int
    rates: Rates | None
    speeds: dict[Schedule, float]

    def examples(self) -> Examples:
        features = features_of(self.workload, self.target, self.threads, self.rates)
        space = get_backend(self.target.backend).space(self.workload.operator, self.target, self.threads)
        rows = [beside_default(features(schedule), features(space.default)) for schedule in self.speeds]
        label = f"{self.workload.operator.kind} on {self.target.device_class}, threads {self.threads}"
        return Examples(self.workload.hash, label, rows, np.array(list(self.speeds.values())))


def training_data_of(session: Session, task: Task) -> TrainingData | None:
    """None if too few of its trials can be learnt from. Of very many, the fastest and an even sample are kept."""
    if not task_policy(task).searches:
        return None
    workload, target = workloads.parsed(task.workload), Target.model_validate(task.target)
    space = get_backend(target.backend).space(workload.operator, target, task.threads)
    rows = costmodels.training_trials(session, task, _MOST_READ)
    speeds = {Schedule(schedule): 1 / relative if relative else 0.0 for schedule, relative in rows}
    chosen = list(speeds)
    if len(chosen) > _MOST_TRIALS:
        half = _MOST_TRIALS // 2
        chosen = [*heapq.nlargest(half, chosen, key=speeds.__getitem__), *chosen[:: len(chosen) // half + 1]]
    speeds = {schedule: speeds[schedule] for schedule in chosen if schedule in space}
    if len(speeds) < FEWEST_TRIALS or not any(speeds.values()):
        return None
    return TrainingData(workload, target, task.threads, rates_of(session, task.device_class), speeds)
