"""/v1/jobs/{id}/events"""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Request
from fastapi.responses import StreamingResponse

from service.api.news import News, NewsDesk, read_news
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
    events = _stream(request.app.state.news, job_id, read_news(service, job_id, last_event_id))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


async def _stream(desk: NewsDesk, job_id: str, news: News) -> AsyncIterator[str]:
    yield news.text
    while not news.is_last:
        news = await desk.wait(job_id, news.number, _KEEP_ALIVE_SECONDS)
        yield news.text or ": waiting\n\n"
