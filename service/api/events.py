"""/v1/jobs/{id}/events"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from db import jobs
from service.api.jobs import find_job
from service.api.parameters import Key, TheService
from service.context import Service

router = APIRouter(tags=["jobs"])

_POLL_SECONDS = 0.2
_KEEP_ALIVE_SECONDS = 10.0
_AT_ONCE = 500


@router.get(
    "/v1/jobs/{id}/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
)
def stream_events(
    service: TheService, id: Key, last_event_id: Annotated[int, Header(ge=0, lt=2**62)] = 0
) -> StreamingResponse:
    """Server-sent `state`, `trial` and `best` events, from the start or after `Last-Event-ID`, until the job ends."""
    with service.read() as session:
        find_job(session, id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_stream(service, id, last_event_id), media_type="text/event-stream", headers=headers)


async def _stream(service: Service, job_id: str, number: int) -> AsyncIterator[str]:
    sent_at, is_over = time.monotonic(), False
    while not is_over:
        text, number, is_over = await run_in_threadpool(_read, service, job_id, number)
        if text or time.monotonic() > sent_at + _KEEP_ALIVE_SECONDS:
            sent_at = time.monotonic()
            yield text or ": waiting\n\n"
        elif not is_over:
            await asyncio.sleep(_POLL_SECONDS)


def _read(service: Service, job_id: str, number: int) -> tuple[str, int, bool]:
    with service.read() as session:
        job = find_job(session, job_id)
        events = jobs.events_after(session, job_id, number, _AT_ONCE)
        text = "".join(f"id: {one.number}\nevent: {one.kind}\ndata: {json.dumps(one.data)}\n\n" for one in events)
        number = events[-1].number if events else number
        return text, number, job.ended and number >= job.event_count
