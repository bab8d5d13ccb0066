"""/v1/events and /v1/jobs/{id}/events"""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from db import events
from db.engine import AWAY
from db.jobs import LabelFilter
from service.api import access
from service.api.event_polling import EventBatch, EventPoller, read_changes, read_job_events
from service.api.parameters import Key, Labelled, TheService
from service.errors import Conflict
from service.lookup import find_job

router = APIRouter(prefix="/v1", tags=["jobs"])

_KEEP_ALIVE_SECONDS = 10.0
_KEEP_ALIVE = ": waiting\n\n"
_MEDIA_TYPE = "text/event-stream"
_STREAM_ROUTE: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {_MEDIA_TYPE: {}}}},
}


@router.get("/jobs/{id}/events", **_STREAM_ROUTE)
def stream_events(
    service: TheService, request: Request, id: Key, last_event_id: Annotated[int, Header(ge=0, lt=2**62)] = 0
) -> StreamingResponse:
    """Server-sent `state`, `trial` and `best` events, from the start or after `Last-Event-ID`, until the job ends."""
    with service.read() as session:
        job_id = find_job(session, id).id
    first = read_job_events(service, job_id, last_event_id)
    return _streaming(_of_job(request.app.state.event_poller, job_id, first))


@router.get("/events", **_STREAM_ROUTE)
def stream_changes(
    service: TheService,
    request: Request,
    labels: Labelled,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**62)] = None,
    after: Annotated[int | None, Query(ge=0, lt=2**62, description="If there is no `Last-Event-ID`.")] = None,
) -> StreamingResponse:
    """A server-sent `state` event for each change of any job's state, until the service stops.

    Its data has `job_id`, `state`, `workload_hash`, `labels`, `trials_done`, `error` and `created_at`. The stream
    starts after `Last-Event-ID`, so 0 gives every change on record. With no id it starts now, and first sends the
    `id` to resume from.
    """
    latest = service.database.glance(events.latest_position)
    position = after if last_event_id is None else last_event_id
    if position is None:
        return _streaming(_of_all_jobs(request, labels, f"id: {latest}\n\n", latest))
    if position > latest:
        raise Conflict(f"there is no event {position}, as the latest is {latest}: that id is from another database")
    first = read_changes(service, position, labels)
    return _streaming(_of_all_jobs(request, labels, first.text() or _KEEP_ALIVE, first.last_id))


def _streaming(texts: AsyncIterator[str]) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(texts, media_type=_MEDIA_TYPE, headers=headers)


async def _of_job(poller: EventPoller, job_id: str, batch: EventBatch) -> AsyncIterator[str]:
    yield batch.text()
    while not batch.is_last:
        batch = await poller.wait(job_id, batch.last_id, _KEEP_ALIVE_SECONDS)
        yield batch.text() or _KEEP_ALIVE


async def _of_all_jobs(request: Request, labels: LabelFilter, opening: str, position: int) -> AsyncIterator[str]:
    """It may outlast its token, so nothing is sent without asking again whether the caller may read."""
    poller: EventPoller = request.app.state.event_poller
    yield opening
    sent_at, is_last = time.monotonic(), False
    while not is_last:
        batch = await poller.wait(None, position, _KEEP_ALIVE_SECONDS)
        text, is_last = batch.text(labels), batch.is_last
        if text or time.monotonic() >= sent_at + _KEEP_ALIVE_SECONDS:
            try:
                if not await run_in_threadpool(access.is_still_known, request):
                    return
            except AWAY:  # These events are read again once the database is back.
                text, batch = "", EventBatch((), position)
            yield text or _KEEP_ALIVE
            sent_at = time.monotonic()
        position = batch.last_id
