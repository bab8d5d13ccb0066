"""How tasks and jobs end. Every function here needs the job's lock."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy.orm import Session

from db import bests, jobs, rounds
from db.clock import now
from db.models import Job, Task, Trial
from service.context import request_step
from service.jobs.spaces import trial_of
from tuner.space import Schedule
from tuner.trial import winner


def set_state(session: Session, job: Job, state: str) -> None:
    job.state = state
    if job.ended:
        job.finished_at = now(session)
    jobs.add_event(session, job, "state", {"state": state, "trials_done": job.trials_done, "error": job.error})


def conclude(session: Session, task: Task, finals: Sequence[Trial]) -> None:
    """End a task from its final round, in which its finalists met the default and the stored best."""
    default = next(trial for trial in finals if trial.bundle_digest == task.control_digest)
    incumbent = bests.incumbent(session, task)
    holder = incumbent.trial.schedule if incumbent else default.schedule
    if not any(trial.schedule == holder and (trial.relative or 2) <= 1 for trial in finals):
        holder = default.schedule
    finalists = [trial for trial in finals if trial.role == "finalist"]
    champion = _winner(finals, Schedule(holder))
    result = champion if champion in finalists else _winner(finalists, Schedule(holder))
    if champion is None or result is None or default.seconds is None:
        fail_on(session, task, default if default.seconds is None else finalists[0], "in the final round, a schedule")
        return
    bests.add(session, task, champion, "final")
    task.best_trial = result
    _end_task(session, task, "succeeded")


def settle(session: Session, task: Task, result: Trial) -> None:
    """End a kernel's task without a final round, as it has nothing to choose from."""
    task.best_trial = result
    _end_task(session, task, "succeeded")


def cancel(session: Session, job: Job) -> None:
    """This takes effect at once and needs no board: the baseline and every timed schedule are already checked."""
    if not job.ended:
        for task in _open_tasks(job):
            _stop(session, task, "cancelled", keep=True)
        set_state(session, job, "cancelled")


def fail(session: Session, task: Task, reason: str, bad_input: bool = False, keep: bool = False) -> None:
    """The job's other tasks go on, and it fails when they have ended. With `keep`, the best so far is served."""
    if task.job.error is None:
        reason = reason if task.kernel is None else f"in kernel {task.kernel}, {reason}"
        task.job.error = f"on {task.device_class}: {reason}" if len(task.job.own_tasks) > 1 else reason
        task.job.bad_input = bad_input
    for other in _open_tasks(task.job):  # A model needs all of its kernels. What they have found so far is sound.
        if other is not task and other.whole is task.whole:
            is_kernel = other.kernel is not None
            _stop(session, other, "cancelled" if is_kernel else "failed", keep or is_kernel)
    _end_task(session, task, "failed", keep)


def fail_on(session: Session, task: Task, trial: Trial, what: str) -> None:
    if task.workload.kind == "model":
        what = "the check of the whole model"
    fail(session, task, f"{what} failed with {trial.status}: {trial.detail}")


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
    elif task.kernel is not None and state == "succeeded":
        request_step(session, task.whole)


def _stop(session: Session, task: Task, state: str, keep: bool) -> None:
    drop_open_rounds(session, task)
    task.state, task.step_due_at = state, None
    if state == "succeeded" or task.best_trial is None or task.baseline_trial_id is None:
        return
    incumbent = bests.incumbent(session, task)
    held = incumbent.trial if incumbent else task.best_trial
    champion = _winner([task.best_trial, held], Schedule(held.schedule))
    if champion and keep and (incumbent is None or champion is not held):
        bests.add(session, task, champion, "partial")
    if task.job.unconstrained:
        task.best_trial = champion


def _winner(trials: Sequence[Trial], incumbent: Schedule) -> Trial | None:
    """Of two trials of one schedule, the later in the list stands for it."""
    best = winner(map(trial_of, trials), incumbent)
    return next((trial for trial in reversed(trials) if best and best.schedule == trial.schedule), None)
