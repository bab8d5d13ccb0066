"""/v1/jobs"""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from sqlalchemy.orm import Session

from db import jobs, trials
from db.models import Job
from service import results
from service.api.access import User
from service.api.paging import Page, Window
from service.api.parameters import PRINTABLE, Key, Labelled, TheService
from service.api.responses import BUNDLE_ROUTE, bundle_file
from service.jobs import ending
from service.jobs.request import JobRequest
from service.jobs.submit import prepare, submit
from service.jobs.waiting import waiting_for
from service.lookup import find_job
from service.views import JobView, TrialView

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


def job_view(session: Session, job: Job) -> JobView:
    session.flush()
    return JobView.of(job, waiting_for(session, job))


@router.post("", status_code=202)
def submit_job(
    service: TheService,
    caller: User,
    request: JobRequest,
    response: Response,
    idempotency_key: Annotated[str | None, Header(max_length=255, pattern=PRINTABLE)] = None,
) -> JobView:
    """The body may be a workload's file as it is, to which the job's other fields may be added.

    The same request under the same `Idempotency-Key` gives the job that it gave before.
    """
    if idempotency_key and caller.token_id:
        idempotency_key = f"{caller.name}\n{idempotency_key}"  # Each name has keys of its own.
    request = prepare(service, request)
    with service.write() as session:
        job = submit(session, request, idempotency_key or None, caller.name)
        response.headers["Location"] = f"{router.prefix}/{job.id}"
        return job_view(session, job)


@router.get("")
def list_jobs(
    service: TheService,
    window: Window,
    labels: Labelled,
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    workload_hash: Annotated[str | None, Query(pattern=PRINTABLE)] = None,
) -> Page[JobView]:
    """Newest first."""
    with service.read() as session:
        found = jobs.page(session, window.cursor, window.rows, state, workload_hash, labels)
        return window.page(found, lambda job: job.number, partial(job_view, session))


@router.get("/{id}")
def get_job(service: TheService, id: Key) -> JobView:
    with service.read() as session:
        return job_view(session, find_job(session, id))


@router.get("/{id}/trials")
def list_trials(service: TheService, id: Key, window: Window) -> Page[TrialView]:
    """The schedules tried, in the order in which they finished."""
    with service.read() as session:
        found = trials.page(session, find_job(session, id).id, window.cursor, window.rows)
        return window.page(found, lambda trial: trial.number, TrialView.of)


@router.post("/{id}/cancel")
def cancel_job(service: TheService, id: Key) -> JobView:
    """Stop at once, and keep the best so far. A job that has ended stays as it is."""
    with service.write() as session:
        job = jobs.lock(session, find_job(session, id).id)
        ending.cancel(session, job)
        return job_view(session, job)


@router.get("/{id}/bundle", **BUNDLE_ROUTE)
def get_job_bundle(service: TheService, id: Key, request: Request) -> Response:
    """This job's own result, as a `.ragtune` file."""
    with service.read() as session:
        job = find_job(session, id)
        return bundle_file(request, results.bundle_of_job(session, job), job.workload.kind)
