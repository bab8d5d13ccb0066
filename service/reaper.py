"""Repairing what a dead process or a lost message left waiting. Any number of reapers may run at once."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import Counter

from sqlalchemy.orm import Session

from db import devices, jobs, rounds
from db.clock import now
from db.engine import AWAY
from service.context import Service, queue_round, request_step
from service.fleet import health, logins, retries
from service.jobs.submit import plan_waiting

log = logging.getLogger(__name__)

PERIOD_SECONDS = 0.5
PATIENCE_SECONDS = 4.0
"""How long a message may go unanswered before it is sent again."""
_PERIODS_FOR_LOGINS = 4


def run(service: Service, stop: threading.Event) -> None:
    """While the service was away no board could renew, so each gets a whole lease to do so before it is judged."""
    away_at = time.monotonic()
    for period in itertools.count():
        if stop.wait(PERIOD_SECONDS):
            return
        started = time.monotonic()
        try:
            reap(service, judge=started > away_at + service.settings.lease_seconds)
            if period % _PERIODS_FOR_LOGINS == 0:
                logins.reconcile(service)
        except AWAY as error:
            log.warning("the database is away, so the reaper waits: %s", getattr(error, "orig", error))
            away_at = time.monotonic()
        except Exception:
            log.exception("the reaper failed, and will try again")


def reap(service: Service, patience: float = PATIENCE_SECONDS, judge: bool = True) -> None:
    """It looks without a lock, and then locks one job at a time to look again and repair."""
    with service.read() as session:
        silent = judge and devices.any_silent(session, service.settings.lease_seconds)
        lapsed = [(round_.id, round_.device_id) for round_ in rounds.lapsed(session)] if judge else []
        unclaimed = _unclaimed(session, patience)
        task_ids = jobs.task_ids_needing_a_step(session, patience)
    if silent:
        with service.write() as session:
            devices.mark_silent_offline(session, service.settings.lease_seconds)
    for round_id, device_id in lapsed:
        _take_back(service, round_id, device_id or 0)
    for round_id in unclaimed:
        _offer_again(service, round_id)
    for task_id in task_ids:
        with service.write() as session:
            task = jobs.lock_task(session, task_id)
            if not task.ended:
                request_step(session, task)
    health.end_quarantines(service)
    plan_waiting(service)


def _unclaimed(session: Session, patience: float) -> list[int]:
    """Rounds that wait although boards of their class are idle: one for each such board."""
    waiting = rounds.unclaimed(session, patience)
    if not waiting:
        return []
    busy = devices.busy_ids(session)
    idle = Counter(board.device_class for board in devices.usable(session) if board.id not in busy)
    chosen = []
    for round_ in waiting:
        if idle[round_.device_class] > 0:
            idle[round_.device_class] -= 1
            chosen.append(round_.id)
    return chosen


def _take_back(service: Service, round_id: int, device_id: int) -> None:
    with service.write() as session:
        device = devices.lock(session, device_id)
        round_ = rounds.lock(session, round_id)
        is_held = round_ is not None and (round_.state, round_.device_id) == ("leased", device_id)
        if round_ and is_held and (round_.lease_expires_at or 0) < now(session):
            retries.lapse(session, device, round_)


def _offer_again(service: Service, round_id: int) -> None:
    with service.write() as session:
        round_ = rounds.lock(session, round_id)
        if round_ and round_.state == "queued":
            if round_.shunned_id and not retries.others_can_run(session, round_, round_.shunned_id):
                round_.shunned_id = None
            queue_round(session, round_)
