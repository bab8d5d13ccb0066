"""How tasks and jobs end. Every function here needs the job's lock."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy.orm import Session

from db import bests, events, rounds
from db.clock import now
from db.models import Job, Round, Task, Trial
from service.jobs.spaces import trial_of
from service.policies import task_policy
from tuner.space import Schedule
from tuner.trial import winner, winners


def set_state(session: Session, job: Job, state: str) -> None:
    job.state = state
    if job.ended:
        job.finished_at = now(session)
    events.add_change(session, job)


def conclude(session: Session, final: Round) -> None:
    """End a task from its final round, in which its finalists met the default and the stored best."""
    task, finals = final.task, final.trials
    default = next(trial for trial in finals if trial.bundle_digest == task.control_digest)
    bests.lock(session, task.workload_hash)
    incumbent = bests.incumbent(session, task)
    stored = Schedule(incumbent.trial.schedule) if incumbent else None
    rivals = {Schedule(trial.schedule) for trial in finals if trial.role == "rival"}
    chosen = winners([trial_of(trial) for trial in finals], rivals, Schedule(default.schedule), stored)
    if chosen is None or default.seconds is None:
        finalist = next(trial for trial in finals if trial.role == "finalist")
        fail_on(session, task, default if default.seconds is None else finalist, "in the final round, a schedule")
        return
    by_schedule = {Schedule(trial.schedule): trial for trial in finals}
    served, result = chosen
    if incumbent is None or stored in by_schedule:
        is_served = True
    elif incumbent.created_at >= final.queued_at:
        # It was stored too late to be in this round, so their ratios to the default decide.
        faster = _winner([by_schedule[served], incumbent.trial], Schedule(incumbent.trial.schedule))
        is_served = faster is by_schedule[served]
    else:
        # A model's plan that is only timed has other weights than the stored best's, and so did not meet it.
        is_served = task.job.schedule is None or task.plan is None
    if is_served:
        bests.add(session, task, by_schedule[served], "final")
    task.best_trial = by_schedule[result]
    _end_task(session, task, "succeeded")


def settle(session: Session, task: Task, result: Trial) -> None:
    """End a task without a final round, as it has nothing to choose from."""
    task.best_trial = result
    _end_task(session, task, "succeeded")


def cancel(session: Session, job: Job) -> None:
    """This takes effect at once and needs no board: the baseline and every timed schedule are already checked."""
    if not job.ended:
        for task in _open_tasks(job):
            _stop(session, task, "cancelled", keep=True)
        set_state(session, job, "cancelled")


def fail(session: Session, task: Task, reason: str, bad_input: bool = False, keep: bool = False) -> None:
    """Other device classes go on, and the job fails when they end. With `keep`, the best so far is served."""
    if task.job.error is None:
        reason = task_policy(task).locate(task, reason)
        task.job.error = f"on {task.device_class}: {reason}" if len(task.job.own_tasks) > 1 else reason
        task.job.bad_input = bad_input
    for other in _open_tasks(task.job):
        if other is not task and other.whole is task.whole:
            _stop(session, other, *task_policy(other).end_beside_failure(keep))
    _end_task(session, task, "failed", keep)


def fail_on(session: Session, task: Task, trial: Trial, what: str) -> None:
    fail(session, task, f"{task_policy(task).name_of_failed(what)} failed with {trial.status}: {trial.detail}")


def fail_unplanned(session: Session, job: Job, reason: str) -> None:
    job.error, job.bad_input = reason, True
    set_state(session, job, "failed")


def drop_open_rounds(session: Session, task: Task) -> None:
    """A board that holds one learns at its next call. Trials that were never tried leave no trace."""
    for round_ in rounds.open_of(session, task):
        round_.state, round_.finished_at = "dropped", now(session)
        round_.trials = [trial for trial in round_.trials if trial.status != "pending"]


def _open_tasks(job: Job) -> list[Task]:
    """In one order for every job, since stopping a task locks its workload."""
    return sorted((task for task in job.tasks if not task.ended), key=lambda task: task.workload_hash)


def _end_task(session: Session, task: Task, state: str, keep: bool = False) -> None:
    _stop(session, task, state, keep)
    if all(task.ended for task in task.job.tasks):
        set_state(session, task.job, "failed" if task.job.error else "succeeded")
    elif state == "succeeded":
        task_policy(task).on_success(session, task)


def _stop(session: Session, task: Task, state: str, keep: bool) -> None:
    drop_open_rounds(session, task)
    task.state, task.step_due_at = state, None
    if state == "succeeded" or task.best_trial is None or task.baseline_trial_id is None:
        return
    if keep:
        bests.lock(session, task.workload_hash)
    incumbent = bests.incumbent(session, task)
    held = incumbent.trial if incumbent else task.best_trial
    chosen = _winner([task.best_trial, held], Schedule(held.schedule))
    if chosen and keep and (incumbent is None or chosen is not held):
        bests.add(session, task, chosen, "partial")
    if task.job.unconstrained:
        task.best_trial = chosen


def _winner(trials: Sequence[Trial], incumbent: Schedule) -> Trial | None:
    """Of two trials of one schedule, the later in the list stands for it."""
    best = winner(map(trial_of, trials), incumbent)
    return next((trial for trial in reversed(trials) if best and best.schedule == trial.schedule), None)
