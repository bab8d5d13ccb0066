"""Models' jobs, and what earlier ones did for a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from db.models import Job, Task, Trial, Workload
from db.trials import same_search


def first_default_seconds(session: Session, task: Task) -> float | None:
    """The earliest on record, so that a repeated job shares out its budget as the first did."""
    timed = select(Trial.seconds / Trial.relative).join(Trial.task).where(Trial.seconds.is_not(None), ~Trial.withdrawn)
    return session.scalar(timed.where(same_search(task)).order_by(Trial.id).limit(1))


def stored_trials(session: Session, task: Task) -> int:
    tried = select(func.count()).select_from(Trial).join(Trial.task).where(Trial.number.is_not(None), ~Trial.withdrawn)
    return session.scalar(tried.where(same_search(task), Task.id != task.id)) or 0


def earlier_searches(session: Session, task: Task) -> list[Task]:
    """Those that ended well, held the same knobs and had as much time, oldest first."""
    query = select(Task).join(Task.job).where(same_search(task), Task.state == "succeeded", Task.kernel.is_not(None))
    as_long: ColumnElement[bool] = Job.budget_seconds.is_(None)
    if task.job.budget_seconds:
        as_long |= Job.budget_seconds >= task.job.budget_seconds
    found = session.scalars(query.where(as_long, Task.round_count > 0).order_by(Task.id))
    return [one for one in found if (one.knobs or {}) == (task.knobs or {})]


def timed_default(session: Session, task: Task) -> Trial:
    """The trial of the task's opening round that timed the default schedule."""
    query = select(Trial).where(Trial.task_id == task.id, Trial.bundle_digest == task.control_digest)
    return session.scalars(query.where(Trial.seconds.is_not(None)).order_by(Trial.id.desc()).limit(1)).one()


def checks_of(session: Session, task: Task) -> Sequence[Trial]:
    """All of a task's trials, oldest first."""
    return session.scalars(select(Trial).where(Trial.task_id == task.id).order_by(Trial.id)).all()


def models_resting_on_withdrawn(session: Session) -> Sequence[int]:
    """Models' own tasks, in jobs with a kernel of which any trial has been withdrawn."""
    touched = select(Task.workload_hash).join(Trial, Trial.task_id == Task.id).where(Trial.withdrawn)
    job_ids = select(Task.job_id).where(Task.kernel.is_not(None), Task.workload_hash.in_(touched))
    return session.scalars(select(Task.id).where(Task.kernel.is_(None), Task.job_id.in_(job_ids))).all()


def any_is_a_model(session: Session, job_ids: Sequence[str]) -> bool:
    models = session.scalars(select(Job.id).join(Job.workload).where(Workload.kind == "model"))
    return not set(job_ids).isdisjoint(models)
