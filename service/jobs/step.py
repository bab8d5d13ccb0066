"""The search step: read a task's state, decide its next round, and store it.

Deciding takes time and holds no lock. Storing checks that no other step added a round meanwhile, so a step may run
twice at once, or die at any moment.
"""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from sqlalchemy.orm import Session

from db import blobs, jobs
from db.engine import AWAY
from db.models import Round, Task
from ragtune.errors import InputError, RagtuneError
from service.context import Service, queue_round, request_step
from service.jobs import ending
from service.jobs.planning import ROUNDS_AT_ONCE
from service.jobs.reports import add_phases
from service.policies import task_policy
from service.policies.base import RoundPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Seen:
    round_count: int
    step_requests: int


def run_step(service: Service, task_id: int) -> None:
    try:
        while _step_once(service, task_id):
            pass
    except AWAY:
        log.warning("the database is away; the reaper will ask for a step of task %s again", task_id)
    except Exception as error:
        log.exception("the step of task %s failed", task_id)
        bad_input = isinstance(error, InputError)
        with service.write() as session:
            task = jobs.lock_task(session, task_id)
            if not task.ended:
                reason = str(error) if isinstance(error, RagtuneError) else f"the search failed: {error!r}"
                ending.fail(session, task, reason, bad_input)


def _step_once(service: Service, task_id: int) -> bool:
    """Return whether another step got ahead of this one, which must then look again."""
    started = time.perf_counter()
    with service.read() as session:
        task = session.get(Task, task_id)
        if task is None or task.step_due_at is None:
            return False
        seen = _Seen(task.round_count, task.step_requests)
        policy = task_policy(task)
        propose = policy.proposer(session, task)
    proposed = propose() if propose else []
    with service.write() as session:
        task = jobs.lock_task(session, task_id)
        if task.ended or task.round_count != seen.round_count:
            return not task.ended
        plans = policy.next_rounds(session, task, proposed, is_current=task.step_requests == seen.step_requests)
        for plan in plans:
            _add_round(session, task, plan)
        if plans:
            add_phases(task, {"search": time.perf_counter() - started})
        if task.step_requests != seen.step_requests or len(plans) == ROUNDS_AT_ONCE:
            request_step(session, task)  # At the back of the queue, so that one busy task does not keep this process.
        else:
            task.step_due_at = None
        return False


def _add_round(session: Session, task: Task, plan: RoundPlan) -> None:
    if plan.kind == "final":
        ending.drop_open_rounds(session, task)
        task.state = "finishing"
    for trial in plan.trials:
        trial.job_id, trial.task_id = task.job_id, task.id
        if trial.bundle_digest and not blobs.hold(session, trial.bundle_digest):
            trial.bundle_digest = None  # The database has lost it, so it is built again.
    stage = "measure" if all(trial.bundle_digest for trial in plan.trials) else "build"
    round_ = Round(task_id=task.id, device_class=task.device_class, kind=plan.kind, stage=stage, trials=plan.trials)
    session.add(round_)
    task.round_count += 1
    queue_round(session, round_)
