"""/metrics, for Prometheus. It needs no token, so it holds totals, and names nothing but device classes."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from db import devices
from db.clock import now
from db.engine import AWAY
from db.models import Device, Job, Round, Task
from service.context import Service
from service.views import state_of

router = APIRouter(tags=["health"])

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")


@router.get("/metrics", response_class=Response)
def get_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


class Metrics(Collector):
    """Requests are this process's own. The rest is read from the database, and is the same from any API process."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = CollectorRegistry()
        self.requests = Histogram(
            "ragtune_http_request_seconds",
            "Time until the answer starts",
            ("method", "route", "status"),
            registry=self.registry,
            buckets=(0.005, 0.01, 0.025, 0.1, 0.25, 1, 5),
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            with self._service.read() as session:
                found = [*_of_work(session), *_of_boards(session)]
        except AWAY:
            found = []
        yield GaugeMetricFamily("ragtune_database_up", "Whether the database answers", value=bool(found))
        yield from found


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"ragtune_{name}", meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge


def _of_work(session: Session) -> Iterator[GaugeMetricFamily]:
    jobs = session.execute(select(Job.state, func.count(), func.sum(Job.trials_done)).group_by(Job.state)).all()
    yield _gauge("jobs", "Jobs by state", ["state"], {(state,): count for state, count, _ in jobs})
    yield _gauge("trials", "Schedules tried by the stored jobs", [], {(): float(sum(done for _, _, done in jobs))})
    query = select(Round.device_class, Round.state, func.count(), func.min(Round.queued_at))
    query = query.where(Round.state.in_(("queued", "leased", "set_aside"))).group_by(Round.device_class, Round.state)
    rounds = session.execute(query).all()
    counts = {(name, state): count for name, state, count, _ in rounds}
    yield _gauge("rounds", "Rounds that are queued, leased or set aside", ["device_class", "state"], counts)
    waits = {(name,): now(session) - since for name, state, _, since in rounds if state == "queued"}
    yield _gauge("queue_wait_seconds", "The age of the oldest queued round", ["device_class"], waits)
    due = session.scalar(select(func.min(Task.step_due_at)))
    yield _gauge(
        "search_wait_seconds", "The longest wait for a search step", [], {(): now(session) - due if due else 0}
    )


def _of_boards(session: Session) -> Iterator[GaugeMetricFamily]:
    busy = devices.busy_ids(session)
    states: dict[tuple[str, ...], float] = collections.defaultdict(float)
    loads: dict[tuple[str, ...], float] = collections.defaultdict(float)
    drifts: dict[tuple[str, ...], float] = collections.defaultdict(float)
    for board in session.scalars(select(Device)):
        key = (board.device_class,)
        states[board.device_class, state_of(board, board.id in busy)] += 1
        if board.state == "online":
            loads[key] += board.load
            drifts[key] = max(drifts[key], board.control_drift or 0.0)
    yield _gauge("boards", "Boards by state", ["device_class", "state"], states)
    yield _gauge("boards_load", "The sum of the online boards' loads", ["device_class"], loads)
    yield _gauge("control_drift", "The largest drift of an online board", ["device_class"], drifts)


class RequestTimer:
    """Middleware. A request is labelled by its route's pattern, so callers cannot add labels."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self._requests = app, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                method = scope["method"] if scope["method"] in _METHODS else "other"
                labels = method, getattr(scope.get("route"), "path", "none"), message["status"]
                self._requests.labels(*labels).observe(time.perf_counter() - started)
            await send(message)

        await self.app(scope, receive, send_and_note)
