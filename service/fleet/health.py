"""Which boards may be given work. Every function that changes a board needs its row locked."""

from __future__ import annotations

import logging
import statistics

from sqlalchemy.orm import Session

from db import devices, jobs
from db.clock import now
from db.models import ControlTiming, Device, Round, Task
from service.context import Service, wake_board
from service.errors import Conflict

log = logging.getLogger(__name__)

MOST_FAILURES = 5
"""Different rounds failed in a row."""
REFERENCE_ROUNDS = 3
DRIFTED_ROUNDS = 3
_FEWEST_TO_BLAME = 4
"""A round of this many trials, of which none passed, counts as the board's failure."""


def set_hold(session: Session, device: Device, hold: str | None, reason: str | None = None) -> None:
    device.hold, device.hold_reason, device.held_at = hold, reason, now(session) if hold else None
    device.failures = device.drifted_rounds = 0
    log.info("%s is now %s", device.name, hold or "in service", extra={"device": device.name, "reason": reason})
    if hold is None:
        wake_board(session, device.device_class)


def drain(session: Session, device: Device, by: str) -> None:
    """It finishes the stage in hand, and gets no other."""
    if device.hold == "revoked":
        raise Conflict(f"the board {device.name} has been revoked")
    set_hold(session, device, "drained", f"drained by {by}")


def resume(session: Session, device: Device) -> None:
    """Ends a drain or a quarantine, and accepts the board's present speed as its own."""
    if device.hold == "revoked" and device.token_id:
        raise Conflict(f"the token of {device.name} has been revoked: attach it with a new one")
    devices.forget_first_controls(session, device)
    device.control_drift = None
    set_hold(session, device, None)


def note_failure(session: Session, device: Device, round_: Round, reason: str) -> None:
    """One round counts once, since the round may be to blame."""
    if device.failed_round_id != round_.id:
        device.failures, device.failed_round_id = device.failures + 1, round_.id
    if device.failures >= MOST_FAILURES and device.hold is None:
        set_hold(session, device, "failing", f"it failed {device.failures} rounds in a row; the last: {reason[-300:]}")


def note_measured(session: Session, device: Device, round_: Round, max_drift: float) -> None:
    """The board has finished timing a round."""
    own = [trial for trial in round_.trials if trial.device_id == device.id]
    controls = [trial.control_seconds for trial in own if trial.control_seconds]
    if controls:
        device.failures = 0
    elif len(own) >= _FEWEST_TO_BLAME and _has_a_stand_in(session, device):
        note_failure(session, device, round_, f"no trial passed ({own[-1].status}: {own[-1].detail})")
    if controls and round_.kind == "search":  # A final round times other batches.
        _note_control(session, device, round_.task, statistics.median(controls), max_drift)


def _note_control(session: Session, device: Device, task: Task, seconds: float, max_drift: float) -> None:
    subject = f"{task.workload_hash}/{task.device_class}/{task.threads}/{task.generator_version}"
    first = devices.first_control_seconds(session, device, subject, REFERENCE_ROUNDS)
    drift = seconds / statistics.median(first) - 1 if len(first) == REFERENCE_ROUNDS else None
    session.add(ControlTiming(device_id=device.id, subject=subject, seconds=seconds, drift=drift))
    if drift is None:
        return
    device.control_drift = drift
    device.drifted_rounds = device.drifted_rounds + 1 if drift > max_drift else 0
    if device.drifted_rounds >= DRIFTED_ROUNDS and device.hold is None and _has_a_stand_in(session, device):
        set_hold(session, device, "drifting", f"the default schedule now runs {drift:.0%} slower on it than at first")


def _has_a_stand_in(session: Session, device: Device) -> bool:
    """Trials rank by their ratio to a control timed beside them, so a drifting board is better than none."""
    others = devices.usable_ids(session, device.device_class) - {device.id}
    return bool(others) and not jobs.any_task_is_bound_to(session, device.id)


def end_quarantines(service: Service) -> None:
    """A board that has cooled down or been mended comes back by itself. One that has not is soon caught again."""

    def is_over(session: Session, device: Device) -> bool:
        if device.hold == "drifting" and not _has_a_stand_in(session, device):
            return True
        served = now(session) - (device.held_at or 0)
        return device.hold in ("failing", "drifting") and served > service.settings.quarantine_seconds

    with service.read() as session:
        due = [device.id for device in devices.quarantined(session) if is_over(session, device)]
    for device_id in due:
        with service.write() as session:
            if is_over(session, device := devices.lock(session, device_id)):
                set_hold(session, device, None)
