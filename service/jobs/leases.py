"""Handing a round's stage to a board, and taking it back."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import bests, devices, rounds, workloads
from db.clock import now
from db.models import Device, Round, Task, Trial
from ragtune.runtime.target import Target
from service.context import queue_round, request_step
from service.errors import Conflict
from service.jobs import ending
from service.policies import task_policy
from wire.messages import Assignment, GainsOrder, TrialOrder


def can_run(session: Session, device: Device, round_: Round) -> bool:
    """Whether the stage that the round has reached is this worker's to run. `db.rounds` asks the same of all rounds."""
    task, is_build = round_.task, round_.stage == "build"
    suits = device.device_class == task.device_class and device.cpus >= task.threads
    if suits and task.device_id in (None, device.id):
        return not (is_build and device.role == "measure")
    if not is_build or task.target["arch"] not in device.builds_for:
        return False
    return device in devices.builders_for(session, task.device_class, task.device_id)


def grant(session: Session, device: Device, round_: Round, lease_seconds: float) -> None:
    """It needs the lock."""
    task, started = round_.task, now(session)
    round_.state, round_.device_id, round_.lease_expires_at = "leased", device.id, started + lease_seconds
    round_.attempt, round_.waiting_for = round_.attempt + 1, None
    if task.deadline is None and task.job.budget_seconds:
        task.deadline = started + task.job.budget_seconds
    if task.job.state == "queued":
        task.job.started_at = started
        ending.set_state(session, task.job, "running")


def assignment_of(session: Session, round_: Round, renew_seconds: float) -> Assignment:
    task = round_.task
    return Assignment(
        round_id=round_.id,
        attempt=round_.attempt,
        stage="build" if round_.stage == "build" else "measure",
        final=round_.kind == "final",
        workload=workloads.to_json(task.workload),
        target=Target.model_validate(task.target),
        threads=task.threads,
        control=task.control_digest,
        trials=[
            TrialOrder(
                id=trial.id,
                schedule=trial.schedule,
                baseline=trial.role == "baseline",
                bundle=trial.bundle_digest,
                rival=trial.role == "rival",
            )
            for trial in outstanding(round_)
        ],
        renew_seconds=renew_seconds,
        gains=_gains_order(session, task) if round_.kind == "final" and task.kernel is None else None,
        **task_policy(task).instructions(session, round_),
    )


def _gains_order(session: Session, task: Task) -> GainsOrder:
    incumbent = bests.incumbent(session, task)
    return GainsOrder(stored=incumbent.trial.schedule if incumbent else None, compare=task.job.compare)


def hold(session: Session, device: Device, round_id: int, attempt: int, lease_seconds: float) -> Round:
    """Lock the round's job and renew its lease. Raises Conflict if the board does not have it."""
    round_ = rounds.lock(session, round_id)
    if round_ is None or (round_.state, round_.device_id, round_.attempt) != ("leased", device.id, attempt):
        raise Conflict(f"attempt {attempt} of this board does not hold round {round_id}")
    round_.lease_expires_at = now(session) + lease_seconds
    return round_


def outstanding(round_: Round) -> list[Trial]:
    """The trials that still need the round's stage."""
    pending = [trial for trial in round_.trials if trial.status == "pending"]
    return [trial for trial in pending if round_.stage == "measure" or trial.bundle_digest is None]


def hand_back(session: Session, round_: Round, wake: bool = True) -> None:
    """End a lease. What was reported under it stays, and what is left is queued."""
    if not outstanding(round_):
        round_.stage = "measure"
    if outstanding(round_):
        queue_round(session, round_, wake)
        return
    round_.state, round_.finished_at = "done", now(session)
    if round_.kind == "final":
        ending.conclude(session, round_)
        return
    round_.task.state = "searching"
    request_step(session, round_.task)
