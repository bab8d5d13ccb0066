"""/v1/jobs/{id}/events"""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Request
from fastapi.responses import StreamingResponse

from service.api.event_polling import EventBatch, EventPoller, read_events
from service.api.parameters import Key, TheService
from service.lookup import find_job

router = APIRouter(tags=["jobs"])

_KEEP_ALIVE_SECONDS = 10.0


@router.get(
    "/v1/jobs/{id}/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
)
def stream_events(
    service: TheService, request: Request, id: Key, last_event_id: Annotated[int, Header(ge=0, lt=2**62)] = 0
) -> StreamingResponse:
    """Server-sent `state`, `trial` and `best` events, from the start or after `Last-Event-ID`, until the job ends."""
    with service.read() as session:
        job_id = find_job(session, id).id
    events = _stream(request.app.state.event_poller, job_id, read_events(service, job_id, last_event_id))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _stream(poller: EventPoller, job_id: str, batch: EventBatch) -> AsyncIterator[str]:
    yield batch.text
    while not batch.is_last:
        batch = await poller.wait(job_id, batch.number, _KEEP_ALIVE_SECONDS)
        yield batch.text or ": waiting\n\n"
