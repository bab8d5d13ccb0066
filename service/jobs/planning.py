"""What the next round of a search holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy.orm import Session

from db import bests, devices, jobs, rounds, trials, workloads
from db.clock import now
from db.models import Task, Trial
from measure import cores
from ragtune.errors import RagtuneError
from ragtune.limits import MAX_TRIALS
from ragtune.runtime.target import Target
from service.cache import LruCache
from service.costmodels.current import ranker_of, rates_of
from service.jobs.placement import suited_boards
from service.jobs.spaces import is_stale, spaces_of, trial_of
from service.policies.base import RoundPlan
from tuner.search import Features, features_of, get_strategy
from tuner.space import Schedule
from tuner.trial import fastest

ROUND_SIZE = 8
FINALISTS = 4
HINTS = 3
_DISTANT_HINTS = 2
_TRIALS_BEFORE_STOPPING = 16
"""Of its own, however much earlier jobs tried."""
_SMALLEST_ROUND = 4
_TYPICAL_LENGTHS = 512
_BOARDS_FOR_A_SPARE_ROUND = 2
ROUNDS_AT_ONCE = 16
"""The most that one step proposes. Most of a step's time does not depend on how many it does."""
_features = LruCache[Mapping[str, float]](30_000)
"""Each step trains on all of a task's trials, and working out their features again would be most of its time."""


@dataclass(frozen=True)
class Demand:
    open_rounds: int
    wanted: int
    """How many more search rounds the task's boards can use now."""
    boards: int


def demand_for(session: Session, task: Task) -> Demand | None:
    """None if the task needs no round now. This costs far less than a `Planner`.

    A lone board gets one round at a time, each chosen from all that is known. Several boards must not wait for the
    search, so a few rounds are kept queued: no more, since a round proposed early is proposed from less.
    """
    open_rounds = rounds.open_of(session, task)
    suited = suited_boards(session, task)
    boards = max(1, len(suited))
    if task.state != "searching":
        return Demand(0, 1, boards) if task.state == "opening" and not open_rounds else None
    wanted = 0 if open_rounds else 1
    if boards > 1:
        searches = max(1, jobs.count_searching(session, task.device_class, task.job.priority))
        ahead = math.ceil(boards / _BOARDS_FOR_A_SPARE_ROUND / searches)
        idle = len(suited - devices.busy_ids(session))
        queued = sum(round_.state == "queued" for round_ in open_rounds)
        if queued < idle + math.ceil(ahead / 2):  # Waiting until half are gone makes steps fewer and larger.
            wanted = min(idle + ahead - queued, boards + ahead - len(open_rounds))
    is_late = task.deadline is not None and task.deadline <= now(session)
    return Demand(len(open_rounds), min(wanted, ROUNDS_AT_ONCE), boards) if wanted > 0 or is_late else None


class Planner:
    """It reads all that it needs when made, so that `next_rounds` runs outside any transaction."""

    def __init__(self, session: Session, task: Task, demand: Demand, trials_so_far: float) -> None:
        self._task, self._job = task, task.job
        self._workload = workloads.parsed(task.workload)
        self._target = Target.model_validate(task.target)
        self._spaces = spaces_of(task.job, self._target, task)
        self._rows = trials.history(session, task)
        self._history = [trial_of(row) for row in self._rows]
        self._demand = demand
        self._seconds_left = task.deadline - now(session) if task.deadline else math.inf
        self._trials_so_far = trials_so_far
        incumbent = bests.incumbent(session, task)
        self._incumbent = incumbent.trial if incumbent else None
        neighbours = bests.nearest(session, task.workload, task.device_class, HINTS)
        if self._job.strategy == "model" and len(neighbours) < HINTS and task.trials_done < ROUND_SIZE:
            neighbours += bests.of_its_kind(session, task, min(HINTS - len(neighbours), _DISTANT_HINTS))
        self._hints = [Schedule(best.trial.schedule) for best in neighbours]
        self._ranker = ranker_of(session, self._target.backend) if self._job.strategy == "model" else None
        self._rates = rates_of(session, task.device_class)

    def next_rounds(self) -> list[RoundPlan]:
        if is_stale(self._task):
            raise RagtuneError("the code generator was upgraded while the job ran: submit it again")
        if self._task.state == "opening":
            return [self._opening()]
        if self._seconds_left <= 0 and self._job.schedule is None:
            return [self._final()]
        if chosen := self._candidates():
            # A budget too small to fill a round for each board is spread over them.
            count = max(math.ceil(len(chosen) / ROUND_SIZE), min(self._demand.wanted, len(chosen) // _SMALLEST_ROUND))
            return [RoundPlan("search", chosen[start::count]) for start in range(count)]
        return [] if self._demand.open_rounds else [self._final()]

    def _opening(self) -> RoundPlan:
        """The baseline and the default, after which the job has a whole bundle whenever it stops."""
        default = self._spaces.default
        is_new = self._job.schedule is not None or all(trial.schedule != default for trial in self._history)
        counts = is_new and self._trials_left() > 0 and default in self._spaces.allowed
        control = _trial("search" if counts else "control", default)
        return RoundPlan("opening", [_trial("baseline", self._spaces.baseline), control])

    def _candidates(self) -> list[Trial]:
        count = self._trials_wanted()
        if count <= 0:
            return []
        if self._job.schedule is not None:
            return [_trial("search", self._spaces.allowed.default)]
        features = self._cached_features()
        may_stop = self._job.until_no_gain and self._task.trials_done >= _TRIALS_BEFORE_STOPPING
        strategy = get_strategy(self._job.strategy, features, self._job.seed, self._hints, self._ranker, may_stop)
        space = self._spaces.allowed.for_lengths(self._workload.quantiles(_TYPICAL_LENGTHS))
        with cores.spare():
            proposals = strategy.propose(space, self._history, count)
        return [Trial(role="search", schedule=dict(one.schedule), predicted=one.predicted) for one in proposals]

    def _cached_features(self) -> Features:
        workload, target, threads, rates = self._workload, self._target, self._task.threads, self._rates
        subject = f"{workload.hash}/{target!r}/{threads}/{rates}"
        work_out = features_of(workload, target, threads, rates)
        return lambda schedule: _features.get((subject, schedule), lambda: work_out(schedule))

    def _trials_left(self) -> int:
        task, budget = self._task, self._task.budget_trials
        pending = sum(row.task_id == task.id and row.status == "pending" for row in self._rows)
        return int((MAX_TRIALS if budget is None else budget) - pending - task.trials_done)

    def _trials_wanted(self) -> int:
        size, seconds = ROUND_SIZE, self._job.budget_seconds
        if seconds and self._seconds_left > 0:
            # A round is built before it is timed, so one that the deadline cuts short wastes its builds.
            pace = max(seconds - self._seconds_left, 1e-3) / (self._trials_so_far / self._demand.boards + 1)
            size = min(size, max(1, int(self._seconds_left / pace)))
        return min(size * self._demand.wanted, self._trials_left())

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
