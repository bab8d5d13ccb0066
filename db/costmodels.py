"""The cost model's versions, and the trials that it learns from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from db.engine import insert_if_absent
from db.models import CostModel, Device, DeviceRates, Task, Trial
from db.trials import same_search

_ENDED = Task.state.in_(("succeeded", "failed", "cancelled"))


def versions(session: Session, backend: str, lineage: str, limit: int) -> Sequence[CostModel]:
    """Newest first."""
    query = select(CostModel).where(CostModel.backend == backend, CostModel.lineage == lineage)
    return session.scalars(query.order_by(CostModel.version.desc()).limit(limit)).all()


def in_use(session: Session, backend: str, lineage: str) -> CostModel | None:
    query = select(CostModel).where(CostModel.backend == backend, CostModel.lineage == lineage)
    query = query.where(CostModel.promoted, ~CostModel.retired)
    return session.scalar(query.order_by(CostModel.version.desc()).limit(1))


def last_version(session: Session, backend: str) -> int:
    return session.scalar(select(func.max(CostModel.version)).where(CostModel.backend == backend)) or 0


def backends(session: Session) -> list[str]:
    """Those that have had a board whose times are real."""
    return sorted(session.scalars(select(Device.backend).where(Device.timing == "measured").distinct()))


def trials_done(session: Session, backend: str, generator_version: int) -> int:
    return int(session.scalar(select(func.sum(Task.trials_done)).where(*_finished(backend, generator_version))) or 0)


def places(session: Session, backend: str, generator_version: int, fewest_trials: int, limit: int) -> Sequence[Task]:
    """The last ended task of each workload, class and thread count that has had so many trials. Newest first."""
    latest = select(func.max(Task.id)).where(*_finished(backend, generator_version))
    latest = latest.group_by(Task.workload_hash, Task.device_class, Task.threads)
    latest = latest.having(func.sum(Task.trials_done) >= fewest_trials)
    return session.scalars(select(Task).where(Task.id.in_(latest)).order_by(Task.id.desc()).limit(limit)).all()


def training_trials(session: Session, task: Task, limit: int) -> Sequence[Any]:
    """Schedules and relative times, null for a failure, from real boards at the task's place. Oldest first."""
    alike = select(Task.id).where(same_search(task))
    query = select(Trial.schedule, Trial.relative).join(Device, Device.id == Trial.device_id)
    query = query.where(Trial.task_id.in_(alike), Trial.role.in_(("search", "control")), Trial.status != "pending")
    query = query.where(~Trial.withdrawn, Device.timing == "measured")
    return session.execute(query.order_by(Trial.id).limit(limit)).all()


def last_trial_id(session: Session) -> int:
    return session.scalar(select(func.max(Trial.id))) or 0


def withdrawn_trials(session: Session, last_id: int) -> int:
    return session.execute(select(func.count()).where(Trial.withdrawn, Trial.id <= last_id)).scalar_one()


def note_rates(session: Session, device_class: str, multiply_adds: float, read_bytes: float) -> None:
    """Interference only ever lowers a rate, so one that is clearly higher replaces the stored one."""
    rates = {"multiply_adds": multiply_adds, "read_bytes": read_bytes}
    if not insert_if_absent(session, DeviceRates, device_class=device_class, **rates):
        for name, rate in rates.items():
            lower = (DeviceRates.device_class == device_class) & (getattr(DeviceRates, name) < rate / 1.1)
            session.execute(update(DeviceRates).where(lower).values({name: rate}))


def _finished(backend: str, generator_version: int) -> tuple[Any, ...]:
    classes = select(Device.device_class).where(Device.backend == backend, Device.timing == "measured")
    return _ENDED, Task.generator_version == generator_version, Task.device_class.in_(classes)
