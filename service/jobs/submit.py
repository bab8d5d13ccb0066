"""Storing a job, and giving it its tasks."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Sequence

from sqlalchemy.orm import Session

from db import devices, jobs, workloads
from db.engine import insert_if_absent
from db.models import Device, Job, Task
from ragtune.errors import InputError
from ragtune.runtime.target import Target
from service.context import Service, request_step
from service.jobs import ending
from service.jobs.request import JobRequest
from service.jobs.spaces import spaces_of
from service.models import accelerator
from service.models import tasks as models
from tuner.backends import get_backend
from tuner.ops import program_of


def submit(session: Session, request: JobRequest, idempotency_key: str | None = None, by: str | None = None) -> Job:
    note = None
    if request.workload.operator.kind == "model":
        note = models.admit(session, request.workload)
    else:
        program_of(request.workload.operator)  # What cannot be compiled is refused even with no board attached.
    job_id = uuid.uuid4().hex
    is_new = insert_if_absent(
        session,
        Job,
        id=job_id,
        idempotency_key=idempotency_key,
        submitted_by=by,
        note=note,
        request_digest=request.digest(),
        workload_hash=workloads.put(session, request.workload).hash,
        budget_trials=request.trials,
        budget_seconds=request.budget.seconds,
        until_no_gain=request.budget.trials is None,
        **request.model_dump(include={"devices", "threads", "strategy", "seed", "priority", "fix", "schedule"}),
    )
    if not is_new:
        job = jobs.by_idempotency_key(session, idempotency_key)
        if job.request_digest != request.digest():
            raise InputError(f"this Idempotency-Key was used for another request, job {job.id}: choose a new one")
        return job
    job = jobs.lock(session, job_id)
    ending.set_state(session, job, "queued")
    _plan(session, job)
    return job


def plan_waiting(service: Service) -> None:
    """Give tasks to the jobs whose boards have attached since they were submitted."""
    with service.read() as session:
        waiting = jobs.unplanned(session)
        asked = {tuple(names) for _, names in waiting}
        met = {names for names in asked if not missing_boards(session, names)}
        ready = [job_id for job_id, names in waiting if tuple(names) in met]
    for job_id in ready:
        with service.write() as session:
            job = jobs.lock(session, job_id)
            try:
                if not job.ended and not job.tasks:
                    _plan(session, job)
            except InputError as error:
                ending.fail_unplanned(session, job, str(error))


def missing_boards(session: Session, names: Sequence[str]) -> list[str]:
    return [name for name, boards in _boards(session, names).items() if not boards]


def _boards(session: Session, names: Sequence[str], is_model: bool = False) -> dict[str, Sequence[Device]]:
    """The boards behind each name. A job that names none gets the class with most boards online."""
    if names:
        return {name: devices.named(session, name) for name in names}
    online = devices.usable(session)
    if is_model:
        online = [board for board in online if not models.objection_to(board)] or online
    counts = Counter(board.device_class for board in online)
    best = max(online, key=lambda board: (board.timing == "measured", counts[board.device_class]), default=None)
    return {"": [board for board in online if best and board.device_class == best.device_class]}


def _plan(session: Session, job: Job) -> None:
    is_model = job.workload.kind == "model"
    named = _boards(session, job.devices, is_model)
    if not all(named.values()):
        return
    host = None
    if job.workload.operator.get("accelerator"):
        if not (found := accelerator.boards_for(session, named if job.devices else {})):
            return
        named, host = found
    by_class: dict[str, dict[str, Sequence[Device]]] = {}
    for name, boards in named.items():
        by_class.setdefault(boards[0].device_class, {})[name] = boards
    tasks = [_task(job, names) for names in by_class.values()]
    kernels = [kernel for task in tasks if is_model for kernel in models.kernel_tasks(session, job, task, host)]
    job.tasks.extend([*tasks, *kernels])
    if is_model and job.schedule is not None:
        job.budget_trials = len(kernels) // len(tasks)
    session.flush()
    for task in tasks:
        request_step(session, task)


def _task(job: Job, named: dict[str, Sequence[Device]]) -> Task:
    """One board named alone gets the whole task. Several names within one class open it to the class."""
    board = max((board for boards in named.values() for board in boards), key=lambda board: board.cpus)
    if job.threads > board.cpus:
        raise InputError(f"threads is {job.threads}, but {board.name} has {board.cpus} CPUs")
    if job.workload.kind != "model":
        spaces_of(job, Target.model_validate(board.target))
    elif not job.workload.operator.get("accelerator") and (objection := models.objection_to(board)):
        raise InputError(objection)
    return Task(
        workload_hash=job.workload_hash,
        device_class=board.device_class,
        device_id=board.id if list(named) == [board.name] else None,
        target=board.target,
        threads=job.threads,
        generator_version=get_backend(board.backend).generator_version,
    )
