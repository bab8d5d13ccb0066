"""Repairing what a dead process or a lost message left waiting. Any number of reapers may run at once."""

from __future__ import annotations

import logging
import threading

from db import devices, jobs, rounds
from db.clock import now
from db.models import Round
from service.context import Service, queue_round, request_step
from service.jobs import leases
from service.jobs.submit import plan_waiting

log = logging.getLogger(__name__)

PERIOD_SECONDS = 0.5
PATIENCE_SECONDS = 4.0
"""How long a message may go unanswered before it is sent again."""


def run(service: Service, stop: threading.Event) -> None:
    while not stop.wait(PERIOD_SECONDS):
        try:
            reap(service)
        except Exception:
            log.exception("the reaper failed, and will try again")


def reap(service: Service, patience: float = PATIENCE_SECONDS) -> None:
    """It looks without a lock, and then locks one job at a time to look again and repair."""
    with service.read() as session:
        silent = devices.any_silent(session, service.settings.lease_seconds)
        busy = devices.busy_ids(session)
        idle_classes = {board.device_class for board in devices.online(session) if board.id not in busy}
        unclaimed = [round_ for round_ in rounds.unclaimed(session, patience) if round_.device_class in idle_classes]
        stuck = [(round_.task_id, round_.id) for round_ in (*rounds.lapsed(session), *unclaimed)]
        task_ids = jobs.task_ids_needing_a_step(session, patience)
    if silent:
        with service.write() as session:
            devices.mark_silent_offline(session, service.settings.lease_seconds)
    for task_id, round_id in stuck:
        _requeue(service, task_id, round_id)
    for task_id in task_ids:
        with service.write() as session:
            task = jobs.lock_task(session, task_id)
            if not task.ended:
                request_step(session, task)
    plan_waiting(service)


def _requeue(service: Service, task_id: int, round_id: int) -> None:
    with service.write() as session:
        jobs.lock_task(session, task_id)
        round_ = session.get_one(Round, round_id)
        if round_.state == "queued":
            queue_round(session, round_)
        elif round_.state == "leased" and (round_.lease_expires_at or 0) < now(session):
            log.info("the lease on round %s lapsed", round_id)
            round_.lapses += 1
            leases.hand_back(session, round_)
