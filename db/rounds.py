"""Rounds, as a queue. The statements that every call of a board runs are built once."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import and_, bindparam, exists, func, select
from sqlalchemy.orm import Session, joinedload

from db import clock
from db.clock import Now
from db.models import Device, Job, Round, Task

_OPEN = Round.state.in_(("queued", "leased"))
_OWN = and_(
    Round.device_class == bindparam("device_class"),
    Round.stage != bindparam("skipped_stage"),
    Task.threads <= bindparam("cpus"),
    Task.device_id.is_(None) | (Task.device_id == bindparam("board")),
)
_FOR_ANOTHER = (Round.stage == "build") & exists().where(
    Device.device_class == Round.device_class,
    Device.role == "measure",
    Device.state == "online",
    Device.hold.is_(None),
    Device.target["arch"].as_string().in_(bindparam("architectures", expanding=True)),
    Task.device_id.is_(None) | (Task.device_id == Device.id),
).correlate(Round, Task)
_SUITED = (
    select(Round.id)
    .join(Round.task)
    .where(Round.state == "queued", _OWN | _FOR_ANOTHER, Round.shunned_id.is_distinct_from(bindparam("board")))
)
_HELD = (
    select(Round.task_id, func.count().label("boards")).where(Round.state == "leased").group_by(Round.task_id)
).subquery()
_NEXT = (
    _SUITED.join(Task.job)
    .outerjoin(_HELD, _HELD.c.task_id == Round.task_id)
    .order_by(Job.priority.desc(), Round.stage.desc(), func.coalesce(_HELD.c.boards, 0), Round.queued_at, Round.id)
    .limit(bindparam("count"))
)
_ANY = _SUITED.limit(1)
_JOB_OF_ROUND = select(Task.job_id).join(Round).where(Round.id == bindparam("round")).scalar_subquery()
_LOCK = (
    select(Job).where(Job.id == _JOB_OF_ROUND).with_for_update(key_share=True).execution_options(populate_existing=True)
)
_LOADED = (
    select(Round, Now())
    .where(Round.id == bindparam("round"))
    .options(joinedload(Round.task), joinedload(Round.trials))
    .execution_options(populate_existing=True)
)


def _facts(device: Device) -> dict[str, object]:
    skipped = "build" if device.role == "measure" else ""
    facts = {"device_class": device.device_class, "cpus": device.cpus, "board": device.id}
    return {**facts, "skipped_stage": skipped, "architectures": device.builds_for}


def next_for(session: Session, device: Device, count: int) -> Sequence[int]:
    """By priority; then a round that is already built; then the task with fewest boards; then the longest waiting."""
    return session.scalars(_NEXT, {**_facts(device), "count": count}).all()


def any_for(session: Session, device: Device) -> bool:
    return session.scalar(_ANY, _facts(device)) is not None


def lock(session: Session, round_id: int) -> Round | None:
    """Lock the round's job as `db.jobs.lock` does, and then read the round, its task and its trials."""
    job = session.scalar(_LOCK, {"round": round_id})
    found = job and session.execute(_LOADED, {"round": round_id}).unique().first()
    if not found:
        return None
    session.info["locked"] = job  # The session holds rows weakly, and would read this one again.
    round_: Round = found[0]
    clock.remember(session, found[1])
    return round_


def open_of(session: Session, task: Task) -> Sequence[Round]:
    return session.scalars(select(Round).where(Round.task_id == task.id, _OPEN)).all()


def open_states(session: Session) -> set[tuple[int, str]]:
    """Each task's id with the states of its open rounds."""
    query = select(Round.task_id, Round.state).where(_OPEN).distinct()
    return {(task_id, state) for task_id, state in session.execute(query)}


def waits(session: Session) -> dict[int, str]:
    """By task, what holds up a board that has one of its rounds."""
    held = select(Round.task_id, Round.waiting_for, Device.name).join(Device, Device.id == Round.device_id)
    found = session.execute(held.where(Round.state == "leased", Round.waiting_for.is_not(None)))
    return {task_id: f"{board} to get {what}" for task_id, what, board in found}


def last_finished_at(session: Session, job: Job) -> float | None:
    return session.scalar(select(func.max(Round.finished_at)).join(Round.task).where(Task.job_id == job.id))


def count_set_aside(session: Session, task: Task) -> int:
    return session.scalar(select(func.count()).where(Round.task_id == task.id, Round.state == "set_aside")) or 0


def held_by(session: Session, device_id: int) -> Sequence[int]:
    return session.scalars(select(Round.id).where(Round.state == "leased", Round.device_id == device_id)).all()


def lapsed(session: Session) -> Sequence[Round]:
    return session.scalars(select(Round).where(Round.state == "leased", Round.lease_expires_at < Now())).all()


def unclaimed(session: Session, patience: float) -> Sequence[Round]:
    query = select(Round).where(Round.state == "queued", Round.woken_at < Now() - patience)
    return session.scalars(query.options(joinedload(Round.task)).order_by(Round.woken_at)).all()
