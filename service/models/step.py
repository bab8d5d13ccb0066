"""The policies of a model's tasks.

The model's own task has the kernels' defaults timed, shares the budget by those times, and hands it out a round at a
time. Its own rounds check and time the whole model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy.orm import Session

from db import bests, kernels, rounds
from db.clock import now
from db.models import Round, Task, Upload
from ragtune.runtime.chunking import Chunking
from service.context import request_step
from service.jobs import ending
from service.jobs.placement import suited_boards
from service.models import knobs, planning, plans, sharing
from service.models.checks import next_checks
from service.models.drawing import drawing
from service.models.kept import has_a_result, stored_best
from service.models.views import is_emulated, profile_of, steps_of, times_by_call
from service.operators import OperatorTask
from service.policies import task_policy
from service.policies.base import RoundPlan, TaskPolicy
from tuner.backends import get_backend


class KernelTask(OperatorTask):
    """A search as for one operator, with the trials that its model allots to it."""

    scales_results = False  # Its `default_seconds` weighs it among the model's kernels.

    def trials_so_far(self, task: Task) -> float:
        """The kernels share the model's time, which began with two trials for each."""
        return (task.job.trials_done + 2 * len(task.job.tasks)) / len(task.job.own_tasks)

    def next_rounds(self, session: Session, task: Task, proposed: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
        """Its final round waits while more trials may come, and is spared if there is nothing to choose from."""
        request_step(session, task.whole)
        if not proposed or proposed[0].kind != "final":
            return proposed
        is_late = task.most_trials is not None and task.deadline is not None and task.deadline <= now(session)
        awaits_more = task.trials_done == task.allotted and task.allotted != task.most_trials
        if not is_current or (awaits_more and not is_late):
            return []
        was_searched = task.job.budget_trials != 0 and (task.trials_done or task.stored_trials)
        if was_searched or task.knobs or get_backend(task.target["backend"]).final_round_rebuilds:
            return proposed
        if not (stored := stored_best(session, task)):
            bests.add(session, task, kernels.timed_default(session, task), "partial")
        ending.settle(session, task, stored.trial if stored else kernels.timed_default(session, task))
        return []

    def on_success(self, session: Session, task: Task) -> None:
        request_step(session, task.whole)

    def end_beside_failure(self, keep: bool) -> tuple[str, bool]:
        """A model needs all of its kernels. What this one has found so far is sound."""
        return "cancelled", True

    def locate(self, task: Task, reason: str) -> str:
        return f"in kernel {task.kernel}, {reason}"


class ModelTask(TaskPolicy):
    searches = False
    checks_leaders = True
    """Whether the kernels' best so far make a model."""

    def next_rounds(self, session: Session, task: Task, proposed: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
        parts = task.kernel_tasks
        for part in parts:
            if part.ended and not has_a_result(part):
                part.state, part.control_digest, part.best_trial, part.baseline_trial = "opening", None, None, None
                request_step(session, part)
        if any(part.default_seconds is None for part in parts) and not _weigh(session, parts):
            return []
        self.share_out(session, task)
        sharing.allot(session, [part for part in parts if not part.ended], max(1, len(suited_boards(session, task))))
        if task.state == "finishing" or rounds.open_of(session, task) or any(one.state == "opening" for one in parts):
            return []
        return next_checks(session, task, parts, self.checks_leaders and task.job.unconstrained)

    def instructions(self, session: Session, round_: Round) -> dict[str, Any]:
        task = round_.task
        is_open = self.checks_leaders and task.job.unconstrained and task.plan is None
        return {"tries_chunkings": is_open and round_.kind == "opening"}

    def share_out(self, session: Session, whole: Task) -> None:
        sharing.share_out(session, whole)

    def name_of_failed(self, what: str) -> str:
        return "the check of the whole model"

    def default_and_help(self, task: Task) -> tuple[dict[str, Any], dict[str, str]]:
        found = [task_policy(one).default_and_help(one) for one in task.kernel_tasks]
        own = plans.knobs_of(task)
        if plans.chunking_of(own):
            own |= Chunking().model_dump()
        helps = {name: plans.HELP[name.partition(".")[0]] for name in own if name.partition(".")[0] in plans.HELP}
        return own | knobs.joined([default for default, _ in found]), helps | knobs.joined([text for _, text in found])

    def loop_nest(self, task: Task, schedule: Mapping[str, Any]) -> list[str]:
        lines = []
        for at, kernel in enumerate(task.kernel_tasks):
            nest = task_policy(kernel).loop_nest(kernel, knobs.of_kernel(schedule, at))
            lines += [f"kernel {at}:", *(f"  {line}" for line in nest)]
        return lines

    def rewrites(self, task: Task, schedule: Mapping[str, Any]) -> list[str]:
        return [
            f"kernel {at}: {line}"
            for at, kernel in enumerate(task.kernel_tasks)
            for line in task_policy(kernel).rewrites(kernel, knobs.of_kernel(schedule, at))
        ]

    def overview(self, session: Session, task: Task, fold: bool) -> dict[str, Any]:
        upload = session.get(Upload, task.workload.upload_digest)
        graph = drawing(steps_of(session, task), times_by_call(session, task)[0], fold, is_emulated(task))
        facts = {"name": upload and upload.name, "state": task.state, "graph": graph}
        return profile_of(session, task).model_dump() | facts


class QualityTask(ModelTask):
    """Until it has kernels, it looks for its plan."""

    def next_rounds(self, session: Session, task: Task, proposed: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
        if task.kernel_tasks:
            return super().next_rounds(session, task, proposed, is_current)
        return planning.next_rounds(session, task)

    def instructions(self, session: Session, round_: Round) -> dict[str, Any]:
        return {"menu": planning.menu_for(session, round_.task)} if round_.stage == "build" else {}


def _weigh(session: Session, tasks: Sequence[Task]) -> bool:
    """Return False while a kernel's default has no time yet."""
    untimed = [task for task in tasks if task.state == "opening" and not stored_best(session, task)]
    for task in untimed:
        if task.round_count == 0 and task.step_due_at is None:
            request_step(session, task)
    if untimed:
        return False
    for task in tasks:
        task.default_seconds = kernels.first_default_seconds(session, task)
    return True
