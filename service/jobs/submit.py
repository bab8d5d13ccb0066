"""Storing a job, and giving it its tasks."""

from __future__ import annotations

import uuid

from sqlalchemy.orm import Session

from db import jobs, workloads
from db.engine import insert_if_absent
from db.models import Job
from ragtune.errors import InputError
from service.context import Service, request_step
from service.jobs import ending
from service.jobs.placement import missing_boards
from service.jobs.request import JobRequest
from service.policies import job_policy


def prepare(service: Service, request: JobRequest) -> JobRequest:
    """It comes before `submit`, and may take long."""
    workload = job_policy(request.workload.operator.canonical()).prepare(service, request.workload, request.devices)
    return request.model_copy(update={"workload": workload})


def submit(session: Session, request: JobRequest, idempotency_key: str | None = None, by: str | None = None) -> Job:
    note = job_policy(request.workload.operator.canonical()).admit(session, request.workload)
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
        compare=request.compare,
        **request.model_dump(include={"devices", "threads", "strategy", "seed", "priority", "fix", "schedule"}),
    )
    if not is_new:
        job = jobs.by_idempotency_key(session, idempotency_key)
        if job.request_digest != request.digest():
            raise InputError(f"this Idempotency-Key was used for another request, job {job.id}: choose a new one")
        return job
    job = jobs.lock(session, job_id)
    jobs.set_labels(job, request.labels)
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


def _plan(session: Session, job: Job) -> None:
    job.tasks.extend(job_policy(job.workload.operator).opening_tasks(session, job))
    session.flush()
    for task in job.own_tasks:
        request_step(session, task)
