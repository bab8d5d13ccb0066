"""Cutting off a token or a board, and withdrawing results. Each step may be repeated, so a failed call can be."""

from __future__ import annotations

from sqlalchemy.orm import Session

from db import devices, jobs, kernels, rounds, withdrawal
from db.clock import now
from db.models import Task, Token
from service.context import Service, request_step
from service.fleet import health, logins
from service.jobs import ending, leases
from service.models import withdrawal as models
from service.policies import task_policy


def revoke_token(service: Service, token_id: int, by: str) -> list[int]:
    """Returns the ids of its boards, which are revoked with it."""
    with service.write() as session:
        token = session.get_one(Token, token_id)
        token.revoked_at = token.revoked_at or now(session)
        boards = list(devices.ids_of_token(session, token_id))
    for device_id in boards:
        _cut_off(service, device_id, by)
    logins.reconcile(service)
    return boards


def revoke_board(service: Service, device_id: int, by: str) -> None:
    """Its token goes too, or the board could attach again under another name."""
    token_id = _cut_off(service, device_id, by)
    if token_id:
        revoke_token(service, token_id, by)
    else:
        logins.reconcile(service)


def _cut_off(service: Service, device_id: int, by: str) -> int | None:
    with service.write() as session:
        device = devices.lock(session, device_id)
        if device.hold != "revoked":
            health.set_hold(session, device, "revoked", f"revoked by {by}")
        device.state = "offline"
        for round_id in rounds.held_by(session, device_id):
            round_ = rounds.lock(session, round_id)
            if round_ and round_.state == "leased" and round_.device_id == device_id:
                leases.hand_back(session, round_)
        return device.token_id


def withdraw(service: Service, device_id: int) -> int:
    """Returns the number of trials withdrawn. It looks again until it finds none, as running jobs reuse binaries."""
    count = 0
    with service.write() as session:
        withdrawal.mark_builds(session, device_id)
    while True:
        with service.read() as session:
            task_ids = withdrawal.tasks_touched(session, device_id)
        if not task_ids:
            return count + _withdraw_models(service)
        for task_id in task_ids:
            with service.write() as session:
                task = jobs.lock_task(session, task_id)
                count += withdrawal.mark(session, device_id, task)
                if not task.ended:
                    _reopen(session, task)


def _withdraw_models(service: Service) -> int:
    with service.read() as session:
        task_ids = kernels.models_resting_on_withdrawn(session)
    count = 0
    for task_id in task_ids:
        with service.write() as session:
            task = jobs.lock_task(session, task_id)
            marked = models.mark(session, task)
            count += marked
            if marked and not task.ended:
                _reopen(session, task)
    return count


def _reopen(session: Session, task: Task) -> None:
    """Its baseline and its control are built again, and its search goes on with the budget that is left."""
    ending.drop_open_rounds(session, task)
    task.state, task.control_digest, task.baseline_trial = "opening", None, None
    if task_policy(task).scales_results:
        task.default_seconds = None
    task.round_count += 1  # A step that is planning from what was withdrawn then starts over.
    request_step(session, task)
