"""A board fell silent or failed while it held a round. Either may be to blame, so both get a mark.

Every function here needs the board's row and the job's lock.
"""

from __future__ import annotations

import logging

from sqlalchemy.orm import Session

from db import devices, rounds
from db.clock import now
from db.models import Device, Round
from service.context import request_step
from service.fleet import health
from service.jobs import ending, leases, reports
from tuner.trial import Failure
from wire.messages import TrialReport

log = logging.getLogger(__name__)

MOST_LAPSES = 3
MOST_SET_ASIDE = 3
"""Rounds of one task, after which the task fails."""


def others_can_run(session: Session, round_: Round, device_id: int) -> bool:
    others = (worker for worker in devices.in_service(session) if worker.id != device_id)
    return any(leases.can_run(session, worker, round_) for worker in others)


def lapse(session: Session, device: Device, round_: Round) -> None:
    _set_back(session, device, round_, f"{device.name} fell silent")


def try_elsewhere(session: Session, device: Device, round_: Round, reason: str) -> bool:
    """Return False, and do nothing, if no other board could take the round."""
    if not others_can_run(session, round_, device.id):
        return False
    round_.shunned_id = device.id
    _set_back(session, device, round_, f"on {device.name}, {reason}")
    return True


def _set_back(session: Session, device: Device, round_: Round, reason: str) -> None:
    log.warning("round %s: %s", round_.id, reason, extra={"round": round_.id, "device": device.name})
    health.note_failure(session, device, round_, reason)
    round_.lapses += 1
    if round_.lapses < MOST_LAPSES or not leases.outstanding(round_):
        leases.hand_back(session, round_)
        return
    detail = f"round {round_.id} was set aside, as it ended its worker {round_.lapses} times; the last time, {reason}"
    log.warning("%s", detail, extra={"round": round_.id, "job": round_.task.job_id})
    _set_aside(session, device, round_, detail)


def _set_aside(session: Session, device: Device, round_: Round, detail: str) -> None:
    """Its untimed trials count as crashes, so that the search does not propose them again."""
    task = round_.task
    round_.state, round_.finished_at = "set_aside", now(session)
    for trial in round_.trials:
        if trial.status == "pending" and round_.kind == "search":
            report = TrialReport(trial_id=trial.id, failure=Failure("crash", detail))
            reports.record_one(session, device, round_, trial, report)
    round_.trials = [trial for trial in round_.trials if trial.status != "pending"]
    if round_.kind == "search" and rounds.count_set_aside(session, task) < MOST_SET_ASIDE:
        request_step(session, task)
    else:
        ending.fail(session, task, detail, keep=True)
