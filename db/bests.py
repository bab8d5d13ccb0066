"""The best schedules that are served. A place is a workload, a device class and a thread count."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, func, select
from sqlalchemy.orm import Session, joinedload

from db import neighbours, workloads
from db.models import Best, Device, Task, Trial, Workload


def served_ids(condition: ColumnElement[bool]) -> Select[Any]:
    latest = select(func.max(Best.id)).where(condition, ~Best.withdrawn)
    return latest.group_by(Best.workload_hash, Best.device_class, Best.threads)


# Building these statements costs more than running them, so those that answer `best` are built once.
_LOADED = (
    select(Best)
    .options(
        joinedload(Best.trial).options(
            joinedload(Trial.device).load_only(Device.name, Device.timing), joinedload(Trial.task).defer(Task.phases)
        )
    )
    .order_by(Best.id.desc())
)
_OF_WORKLOAD = _LOADED.where(Best.id.in_(served_ids(Best.workload_hash == bindparam("workload_hash"))))
_WITH_IDS = _LOADED.where(Best.id.in_(bindparam("ids", expanding=True)))


def lock(session: Session, workload_hash: str) -> None:
    """Hold the workload's bests until the transaction ends. Whoever needs a job's lock too takes that first."""
    session.execute(select(Workload.hash).where(Workload.hash == workload_hash).with_for_update(key_share=True))


def add(session: Session, task: Task, trial: Trial, reason: str) -> None:
    """Serve a job's winner, unless the best is pinned."""
    lock(session, task.workload_hash)
    served = at(session, task)
    if not (served and served.pinned):
        append(session, trial, task.baseline_trial_id, reason)


def append(session: Session, trial: Trial, baseline_trial_id: int | None, reason: str, **more: Any) -> Best:
    """It needs the lock."""
    task = trial.task
    best = Best(
        workload_hash=task.workload_hash,
        operator_hash=task.workload.operator_hash,
        device_class=task.device_class,
        threads=task.threads,
        generator_version=task.generator_version,
        trial=trial,
        baseline_trial_id=baseline_trial_id,
        reason=reason,
        **more,
    )
    session.add(best)
    session.flush()
    return best


def of_workload(session: Session, workload_hash: str) -> Sequence[Best]:
    """One for each device class and thread count."""
    return session.scalars(_OF_WORKLOAD, {"workload_hash": workload_hash}).all()


def of_workloads(session: Session, hashes: Collection[str]) -> Sequence[Best]:
    return _load(session, Best.id.in_(served_ids(Best.workload_hash.in_(hashes))))


def by_place(served: Sequence[Best]) -> list[Best]:
    return sorted(served, key=lambda best: (best.device_class, best.threads))


def at(session: Session, place: Task | Best) -> Best | None:
    return next(iter(_load(session, Best.id.in_(served_ids(_same_place(place))))), None)


def incumbent(session: Session, task: Task) -> Best | None:
    """The best that this task's result must beat. One from another generator is no rival."""
    best = at(session, task)
    return best if best and best.generator_version == task.generator_version else None


def lineage(session: Session, place: Task | Best) -> Sequence[Best]:
    """Every row of a place, oldest first, withdrawn or not."""
    return _load(session, _same_place(place))[::-1]


def page(session: Session, workload_hash: str, before: int | None, limit: int) -> Sequence[Best]:
    """Every row of a workload, newest first."""
    condition = Best.workload_hash == workload_hash
    return _load(session, condition if before is None else condition & (Best.id < before), limit)


def nearest(session: Session, workload: Workload, device_class: str | None = None, limit: int = 3) -> list[Best]:
    """The bests of the workload's operator, by the distance of their shapes from its own."""
    return _in_order(session, [row.best_id for row in neighbours.ranked(session, workload, device_class)[:limit]])


def of_its_kind(session: Session, task: Task, limit: int) -> list[Best]:
    """The bests of other operators of the task's kind, on its class and threads, by the distance of their shapes."""
    own = task.workload
    if own.kind == "expression":  # Two expressions need have nothing in common.
        return []
    alike = select(Workload.hash).where(Workload.kind == own.kind, Workload.operator_hash != own.operator_hash)
    place = (Best.device_class == task.device_class) & (Best.threads == task.threads)
    served = (
        served_ids(place & Best.workload_hash.in_(alike)).order_by(func.max(Best.id).desc()).limit(neighbours.LIMIT)
    )
    query = select(Best.id, Workload.profile).join(Best.workload).where(Best.id.in_(served))
    rows = session.execute(query.order_by(Best.id.desc())).all()
    order = workloads.nearest_first(own, [row.profile for row in rows])
    return _in_order(session, [rows[at].id for at in order[:limit]])


def nearest_of_each_class(session: Session, workload: Workload, threads: int | None) -> Sequence[Best]:
    """The right thread count matters more than the distance."""
    ranked = sorted(neighbours.ranked(session, workload), key=lambda row: threads not in (None, row.threads))
    ids = {row.device_class: row.best_id for row in reversed(ranked)}
    return session.scalars(_WITH_IDS, {"ids": list(ids.values())}).all()


def _in_order(session: Session, ids: list[int]) -> list[Best]:
    return sorted(session.scalars(_WITH_IDS, {"ids": ids}), key=lambda best: ids.index(best.id))


def _same_place(place: Task | Best) -> ColumnElement[bool]:
    on_class = (Best.workload_hash == place.workload_hash) & (Best.device_class == place.device_class)
    return on_class & (Best.threads == place.threads)


def _load(session: Session, condition: ColumnElement[bool], limit: int | None = None) -> Sequence[Best]:
    return session.scalars(_LOADED.where(condition).limit(limit)).all()
