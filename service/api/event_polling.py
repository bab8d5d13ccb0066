"""Waiting for jobs' events. One query serves every waiting stream, and streams at one place share what is read."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from fastapi.concurrency import run_in_threadpool

from db import jobs
from db.engine import AWAY
from service.context import Service
from service.lookup import find_job

_POLL_SECONDS = 0.2
_AT_ONCE = 500

_Place = tuple[str, int]
"""A job's id, and the number of the last event that a stream has had."""


class EventBatch(NamedTuple):
    text: str
    """Server-sent events, up to the one with `number`."""
    number: int
    is_last: bool = False


def read_events(service: Service, job_id: str, number: int) -> EventBatch:
    with service.read() as session:
        job = find_job(session, job_id)
        events = jobs.events_after(session, job_id, number, _AT_ONCE)
        text = "".join(f"id: {one.number}\nevent: {one.kind}\ndata: {json.dumps(one.data)}\n\n" for one in events)
        number = events[-1].number if events else number
        return EventBatch(text, number, job.ended and number >= job.event_count)


class EventPoller:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: dict[asyncio.Future[EventBatch], _Place] = {}
        self._poller: asyncio.Task[None] | None = None

    async def wait(self, job_id: str, number: int, seconds: float) -> EventBatch:
        """What follows that event. It has no text if nothing does within the time."""
        coming: asyncio.Future[EventBatch] = asyncio.get_running_loop().create_future()
        self._waiting[coming] = (job_id, number)
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            return await asyncio.wait_for(coming, seconds)
        except TimeoutError:
            return EventBatch("", number)
        finally:
            del self._waiting[coming]

    async def _poll(self) -> None:
        while self._waiting:
            found: dict[_Place, EventBatch] = {}
            with suppress(*AWAY):
                found = await run_in_threadpool(self._look, set(self._waiting.values()))
            for coming, place in self._waiting.items():
                if place in found and not coming.done():
                    coming.set_result(found[place])
            is_behind = any(batch.text.count("\n\n") == _AT_ONCE for batch in found.values())
            await asyncio.sleep(0.01 if is_behind else _POLL_SECONDS)

    def _look(self, places: Collection[_Place]) -> dict[_Place, EventBatch]:
        ids = list({job_id for job_id, _ in places})
        live = self._service.database.glance(lambda connection: jobs.live_event_counts(connection, ids))
        due = [(job_id, number) for job_id, number in places if job_id not in live or live[job_id] > number]
        return {place: read_events(self._service, *place) for place in due}
