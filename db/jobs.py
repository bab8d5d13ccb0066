"""Jobs, their tasks and their labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import ColumnElement, Row, Select, func, select
from sqlalchemy.orm import Session, selectinload
from sqlalchemy.orm.attributes import set_committed_value

from db import clock
from db.clock import Now
from db.models import Job, Label, Task, Trial
from db.models.jobs import OPEN_TASK_STATES

LIVE = Job.state.in_(("queued", "running"))

LabelFilter = Collection[tuple[str, str]]
"""Keys and values, all of which a job must have."""


def get(session: Session, job_id: str) -> Job | None:
    return session.scalar(select(Job).where(Job.id == job_id))


def lock(session: Session, job_id: str) -> Job:
    """Hold the job until the transaction ends. Whatever was read before is read again when next used."""
    session.flush()
    session.expire_all()
    clock.remember(session, None)
    return session.scalars(select(Job).where(Job.id == job_id).with_for_update(key_share=True)).one()


def lock_task(session: Session, task_id: int) -> Task:
    task = session.get_one(Task, task_id)
    lock(session, task.job_id)
    return task


def by_idempotency_key(session: Session, key: str | None) -> Job:
    return session.scalars(select(Job).where(Job.idempotency_key == key)).one()


def set_labels(job: Job, labels: Mapping[str, str]) -> None:
    job.label_rows = [Label(key=key, value=value) for key, value in labels.items()]


def having_labels(labels: LabelFilter) -> list[ColumnElement[bool]]:
    return [
        Job.number.in_(select(Label.job_number).where(Label.key == key, Label.value == value)) for key, value in labels
    ]


def page(
    session: Session,
    before: int | None,
    limit: int,
    state: str | None = None,
    workload_hash: str | None = None,
    labels: LabelFilter = (),
) -> Sequence[Job]:
    query = select(Job).options(selectinload(Job.workload)).where(*having_labels(labels))
    if workload_hash:
        query = query.where(Job.workload_hash == workload_hash)
    return newest(session, query, before, limit, state)


def newest(session: Session, query: Select[Job], before: int | None, limit: int, state: str | None) -> Sequence[Job]:
    """A page of the query's jobs, with their labels, tasks and results."""
    query = query.order_by(Job.number.desc()).limit(limit)
    if before is not None:
        query = query.where(Job.number < before)
    if state:
        query = query.where(Job.state == state)
    results = selectinload(Job.tasks).joinedload(Task.best_trial).joinedload(Trial.device)
    found = session.scalars(query.options(results, selectinload(Job.label_rows))).all()
    # A task names its job by id, not by primary key, so each would cost a query to find it.
    for job in found:
        for task in job.tasks:
            set_committed_value(task, "job", job)
    return found


def unplanned(session: Session) -> Sequence[Row[str, list[str]]]:
    """The id and the `devices` of each job that waits for a board to attach."""
    query = select(Job.id, Job.devices).where(Job.state == "queued", ~Job.tasks.any())
    return session.execute(query.order_by(Job.number)).all()


def count_searching(session: Session, device_class: str, priority: int) -> int:
    """The tasks that share the class's boards with one of this priority."""
    query = select(func.count()).select_from(Task).join(Task.job).where(Job.priority >= priority)
    return session.scalar(query.where(Task.state == "searching", Task.device_class == device_class)) or 0


def task_ids_needing_a_step(session: Session, patience: float) -> Sequence[int]:
    """Tasks whose step was asked for too long ago, and searches that have run out of time."""
    late = select(Task.id).where(Task.step_due_at < Now() - patience)
    timed_out = select(Task.id).where(Task.state == "searching", Task.deadline < Now(), Task.step_due_at.is_(None))
    return [*session.scalars(late), *session.scalars(timed_out)]


def any_task_is_bound_to(session: Session, device_id: int) -> bool:
    """Whether a job that named this board alone still needs it."""
    query = select(Task.id).where(Task.state.in_(OPEN_TASK_STATES), Task.device_id == device_id)
    return session.scalar(query.limit(1)) is not None
