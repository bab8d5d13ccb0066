"""What a task's next round holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from sqlalchemy.orm import Session

from db import bests, devices, rounds, trials, workloads
from db.clock import now
from db.models import Task, Trial
from ragtune import Workload
from ragtune.errors import RagtuneError
from ragtune.limits import MAX_TRIALS
from ragtune.runtime.target import Target
from service.jobs.spaces import spaces_of, trial_of
from tuner.backends import get_backend
from tuner.search import features_of, get_strategy
from tuner.space import Schedule
from tuner.trial import fastest

ROUND_SIZE = 8
FINALISTS = 4
HINTS = 3


@dataclass(frozen=True)
class RoundPlan:
    kind: Literal["opening", "search", "final"]
    trials: list[Trial]
    more: bool = False
    """Whether another board is free for a round beside this one."""


class Planner:
    """It reads all that it needs when made, so that `next_round` runs outside any transaction."""

    def __init__(self, session: Session, task: Task) -> None:
        self._task, self._job = task, task.job
        self._workload = Workload.parse(workloads.to_json(task.workload))
        self._target = Target.model_validate(task.target)
        self._spaces = spaces_of(task.job, self._target)
        self._rows = trials.history(session, task)
        self._history = [trial_of(row) for row in self._rows]
        self._open_rounds = len(rounds.open_of(session, task))
        self._boards = 1 if task.device_id else max(1, len(devices.online(session, task.device_class)))
        self._seconds_left = task.deadline - now(session) if task.deadline else math.inf
        incumbent = bests.incumbent(session, task)
        self._incumbent = incumbent.trial if incumbent else None
        neighbours = bests.nearest(session, task.workload, task.device_class)[:HINTS]
        self._hints = [Schedule(best.trial.schedule) for best in neighbours]

    def next_round(self) -> RoundPlan | None:
        if self._task.generator_version != get_backend(self._target.backend).generator_version:
            raise RagtuneError("the code generator was upgraded while the job ran: submit it again")
        if self._task.round_count == 0:
            return self._opening()
        if self._task.state != "searching":
            return None
        if self._seconds_left <= 0 and self._job.schedule is None:
            return self._final()
        if self._open_rounds < self._boards and (chosen := self._candidates()):
            return RoundPlan("search", chosen, more=self._open_rounds + 1 < self._boards)
        return None if self._open_rounds else self._final()

    def _opening(self) -> RoundPlan:
        """The baseline and the default, after which the job has a whole bundle whenever it stops."""
        default = self._spaces.default
        is_new = self._job.schedule is not None or all(trial.schedule != default for trial in self._history)
        counts = is_new and self._job.budget_trials != 0 and default in self._spaces.allowed
        control = _trial("search" if counts else "control", default)
        return RoundPlan("opening", [_trial("baseline", self._spaces.baseline), control])

    def _candidates(self) -> list[Trial]:
        count = self._round_size()
        if count <= 0:
            return []
        if self._job.schedule is not None:
            return [_trial("search", self._spaces.allowed.default)]
        features = features_of(self._workload, self._target, self._task.threads)
        strategy = get_strategy(self._job.strategy, features, self._job.seed, self._hints)
        proposals = strategy.propose(self._spaces.allowed, self._history, count)
        return [Trial(role="search", schedule=dict(one.schedule), predicted=one.predicted) for one in proposals]

    def _round_size(self) -> int:
        task, job = self._task, self._job
        asked = sum(row.task_id == task.id and row.status == "pending" for row in self._rows) + task.trials_done
        size = min(ROUND_SIZE, (MAX_TRIALS if job.budget_trials is None else job.budget_trials) - asked)
        if job.budget_seconds:
            # A round is built before it is timed, so one that the deadline cuts short wastes its builds.
            pace = max(job.budget_seconds - self._seconds_left, 1e-3) / (task.trials_done + 1)
            size = min(size, max(1, int(self._seconds_left / pace)))
        return size

    def _final(self) -> RoundPlan:
        """The job's finalists, and as rivals the default and the stored best where they are not among them."""
        allowed, default = self._spaces.allowed, self._spaces.default
        digests = {Schedule(row.schedule): row.bundle_digest for row in self._rows if row.status == "ok"}
        rivals = [default]
        if self._incumbent:
            rivals.append(Schedule(self._incumbent.schedule))
            digests[rivals[-1]] = self._incumbent.bundle_digest
        digests[default] = self._task.control_digest
        finalists = []
        if self._job.budget_trials != 0:
            ranked = fastest(self._history, len(self._history))
            finalists = [schedule for schedule in ranked if schedule in allowed][:FINALISTS]
            finalists += [schedule for schedule in rivals if schedule in allowed]
        finalists = finalists or [allowed.default]
        entries = dict.fromkeys([*finalists, *rivals])
        return RoundPlan(
            "final", [_trial("finalist" if one in finalists else "rival", one, digests.get(one)) for one in entries]
        )


def _trial(role: str, schedule: Schedule, digest: str | None = None) -> Trial:
    return Trial(role=role, schedule=dict(schedule), bundle_digest=digest)
