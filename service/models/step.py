"""The search step, where a model is concerned. Every function here needs the job's lock.

The model's own task has the kernels' defaults timed, shares the budget by those times, and hands it out a round at a
time. Its own rounds check and time the whole model.
"""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy.orm import Session

from db import bests, kernels, rounds
from db.clock import now
from db.models import Task
from service.context import request_step
from service.jobs import ending
from service.jobs.planning import RoundPlan
from service.jobs.setbacks import suited_boards
from service.models import accelerator
from service.models.checks import next_checks
from service.models.kept import has_a_result, stored_best
from service.models.sharing import allot, share_out


def amend(session: Session, task: Task, plans: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
    """The rounds to add in place of `plans`. `is_current` is whether nothing has happened since they were made."""
    if task.kernel is not None:
        return _pace(session, task, plans, is_current)
    return _advance(session, task) if task.job.workload.kind == "model" else plans


def _pace(session: Session, task: Task, plans: list[RoundPlan], is_current: bool) -> list[RoundPlan]:
    """A kernel's final round waits while more trials may come, and is spared if there is nothing to choose from."""
    request_step(session, task.whole)
    if not plans or plans[0].kind != "final":
        return plans
    is_late = task.most_trials is not None and task.deadline is not None and task.deadline <= now(session)
    if not is_current or (task.trials_done == task.allotted != task.most_trials and not is_late):
        return []
    was_searched = task.job.budget_trials != 0 and (task.trials_done or task.stored_trials)
    if was_searched or task.knobs or accelerator.is_offloaded(task):  # A design is synthesised in its final round.
        return plans
    if not (stored := stored_best(session, task)):
        bests.add(session, task, kernels.timed_default(session, task), "partial")
    ending.settle(session, task, stored.trial if stored else kernels.timed_default(session, task))
    return []


def _advance(session: Session, whole: Task) -> list[RoundPlan]:
    tasks = whole.kernel_tasks
    for task in tasks:
        if task.ended and not has_a_result(task):
            task.state, task.control_digest, task.best_trial, task.baseline_trial = "opening", None, None, None
            request_step(session, task)
    if any(task.default_seconds is None for task in tasks) and not _weigh(session, tasks):
        return []
    share_out(session, whole, tasks)
    allot(session, [task for task in tasks if not task.ended], max(1, len(suited_boards(session, whole))))
    if whole.state == "finishing" or rounds.open_of(session, whole) or any(one.state == "opening" for one in tasks):
        return []
    return next_checks(session, whole, tasks)


def _weigh(session: Session, tasks: Sequence[Task]) -> bool:
    """Return False while a kernel's default has no time yet."""
    untimed = [task for task in tasks if task.state == "opening" and not stored_best(session, task)]
    for task in untimed:
        if task.round_count == 0 and task.step_due_at is None:
            request_step(session, task)
    for task in () if untimed else tasks:
        task.default_seconds = kernels.first_default_seconds(session, task)
    return not untimed
