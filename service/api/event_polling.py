"""Waiting for events. One look at the database serves every stream, and streams at one place share what is read."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fastapi.concurrency import run_in_threadpool

from db import events
from db.engine import AWAY
from db.jobs import LabelFilter
from service.context import Service
from service.lookup import find_job
from service.views import StateChangeView

_POLL_SECONDS = 0.2
_AT_ONCE = 500

_Place = tuple[str | None, int]
"""A job's id, or None for all jobs' changes of state; and the id of the last event that a stream has had."""


class _Message(NamedTuple):
    text: str
    labels: Mapping[str, str]


class EventBatch(NamedTuple):
    messages: Sequence[_Message]
    last_id: int
    """The stream goes on after it."""
    is_last: bool = False

    def text(self, labels: LabelFilter = ()) -> str:
        """The server-sent events of the jobs that have all of these labels."""
        return "".join(one.text for one in self.messages if all(label in one.labels.items() for label in labels))


def read_job_events(service: Service, job_id: str, number: int) -> EventBatch:
    with service.read() as session:
        job = find_job(session, job_id)
        found = events.of_job_after(session, job_id, number, _AT_ONCE)
        messages = [_Message(_event_text(one.number, one.kind, one.data), {}) for one in found]
        number = found[-1].number if found else number
        return EventBatch(messages, number, job.ended and number >= job.event_count)


def read_changes(service: Service, position: int, labels: LabelFilter = ()) -> EventBatch:
    with service.read() as session:
        found = events.changes_after(session, position, labels, _AT_ONCE)
        messages = []
        for change, job in found:
            data = StateChangeView.of(change, job).model_dump(mode="json")
            position = change.position or 0
            messages.append(_Message(_event_text(position, change.kind, data), job.labels))
        if len(found) < _AT_ONCE:  # The rest, as of this snapshot, are of jobs without the labels.
            position = events.latest_position(session.connection())
        return EventBatch(messages, position)


def _event_text(event_id: int, kind: str, data: Mapping[str, Any]) -> str:
    return f"id: {event_id}\nevent: {kind}\ndata: {json.dumps(data)}\n\n"


class EventPoller:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: dict[asyncio.Future[EventBatch], _Place] = {}
        self._poller: asyncio.Task[None] | None = None
        self._is_stopping = False

    def stop(self) -> None:
        """End the streams of all jobs. One job's must break instead, since its end means that the job has ended."""
        self._is_stopping = True

    async def wait(self, job_id: str | None, last_id: int, seconds: float) -> EventBatch:
        """What follows that event. It is empty if nothing does within the time."""
        coming: asyncio.Future[EventBatch] = asyncio.get_running_loop().create_future()
        self._waiting[coming] = (job_id, last_id)
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            return await asyncio.wait_for(coming, seconds)
        except TimeoutError:
            return EventBatch((), last_id)
        finally:
            del self._waiting[coming]

    async def _poll(self) -> None:
        while self._waiting:
            found: dict[_Place, EventBatch] = {}
            with suppress(*AWAY):
                found = await run_in_threadpool(self._look, set(self._waiting.values()))
            for coming, (job_id, last_id) in self._waiting.items():
                batch = found.get((job_id, last_id))
                if job_id is None and self._is_stopping:
                    batch = (batch or EventBatch((), last_id))._replace(is_last=True)
                if batch and not coming.done():
                    coming.set_result(batch)
            is_behind = any(len(batch.messages) == _AT_ONCE for batch in found.values())
            await asyncio.sleep(0.01 if is_behind else _POLL_SECONDS)

    def _look(self, places: Collection[_Place]) -> dict[_Place, EventBatch]:
        service = self._service
        found: dict[_Place, EventBatch] = {}
        if of_jobs := [(job_id, number) for job_id, number in places if job_id]:
            ids = list({job_id for job_id, _ in of_jobs})
            live = service.database.glance(lambda connection: events.live_counts(connection, ids))
            due = [(job_id, number) for job_id, number in of_jobs if job_id not in live or live[job_id] > number]
            found |= {place: read_job_events(service, *place) for place in due}
        if positions := [position for job_id, position in places if job_id is None]:
            latest = service.database.glance(events.latest_position)
            found |= {(None, at): read_changes(service, at) for at in positions if at < latest}
        return found
