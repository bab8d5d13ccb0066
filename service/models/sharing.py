"""Sharing a model's budget among its kernels, and handing it out a round at a time. It needs the job's lock."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy.orm import Session

from db import kernels
from db.models import Task, Trial
from ragtune.limits import MAX_TRIALS
from service.context import request_step
from service.jobs import ending
from service.jobs.planning import ROUND_SIZE
from service.models import budget
from service.models.kept import has_a_result, stored_best


def searched_kernels(whole: Task) -> list[Task]:
    """Those that an accelerator leaves to its host get no share."""
    return [task for task in whole.kernel_tasks if task.device_class == whole.device_class]


def share_out(session: Session, whole: Task, waiting: Sequence[Task] = ()) -> None:
    """Give each kernel the job's deadline, and each but those `waiting` its share."""
    trials, tasks, searched = whole.job.budget_trials, whole.kernel_tasks, searched_kernels(whole)
    shares = dict.fromkeys(searched, MAX_TRIALS)
    if trials is not None:
        shares = dict(zip(searched, budget.shares(trials, [one.weight for one in searched]), strict=True))
    for task in tasks:
        if task.most_trials is None and task not in waiting:
            _grant(session, task, shares.get(task, 0))
    whole.deadline = whole.deadline or min((task.deadline for task in tasks if task.deadline), default=None)
    for task in tasks:
        task.deadline = whole.deadline


def _grant(session: Session, task: Task, share: int) -> None:
    """Start the kernel's search, or end its task with what an earlier job found."""
    earlier = [one for one in kernels.earlier_searches(session, task) if has_a_result(one) or not task.knobs]
    best = stored_best(session, task)
    kept: tuple[Trial | None, Trial | None] = (best.trial, best.baseline_trial) if best else (None, None)
    if task.knobs and earlier and task.job.budget_trials != 0:
        kept = earlier[-1].best_trial, earlier[-1].baseline_trial
    task.stored_trials = sum(one.trials_done for one in earlier) if task.knobs else kernels.stored_trials(session, task)
    # An earlier search may have needed fewer trials than its share, or they may have been pruned.
    had = max([task.stored_trials, *((one.stored_trials or 0) + one.most_trials for one in earlier if one.most_trials)])
    is_settled = kept[0] is not None and ((best is not None and best.pinned) or not budget.pays(share, had))
    if task.job.schedule is not None:
        task.most_trials = 1
    else:
        task.most_trials = 0 if is_settled else max(0, share - task.stored_trials)
    if task.ended:
        return
    if kept[0] and task.most_trials == 0:
        task.control_digest, task.baseline_trial = kept[0].task.control_digest, kept[1]
        ending.settle(session, task, kept[0])
    else:
        request_step(session, task)


def allot(session: Session, tasks: Sequence[Task], boards: int) -> None:
    """Keep two rounds' worth allotted for each board. The next goes to the kernel that is furthest behind its share."""
    allotted = {task: task.allotted or 0 for task in tasks}
    while sum(count - task.trials_done for task, count in allotted.items()) < 2 * boards * ROUND_SIZE:
        if not (wanting := [task for task in tasks if allotted[task] < (task.most_trials or 0)]):
            return
        task = max(wanting, key=lambda one: one.weight / ((one.stored_trials or 0) + allotted[one] + ROUND_SIZE / 2))
        task.allotted = allotted[task] = min(allotted[task] + ROUND_SIZE, task.most_trials or 0)
        request_step(session, task)
