"""The FastAPI application."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI

from ragtune.version import VERSION
from service import dashboard, reaper
from service.api import (
    access,
    bests,
    boards,
    costmodels,
    devices,
    events,
    health,
    history,
    jobs,
    metrics,
    models,
    problems,
    tokens,
    workloads,
)
from service.api.event_polling import EventPoller
from service.api.guard import Guard
from service.context import Service

_TOPICS = (tokens, metrics, jobs, events, models, workloads, devices, health, bests, history, costmodels, dashboard)


def create_app(service: Service, reap: bool = True, exposed: bool = False) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=reaper.run, args=(service, stop), name="reaper", daemon=True)
        thread.start()
        yield
        stop.set()
        thread.join()

    app = FastAPI(title="ragtune", version=VERSION, redoc_url=None, lifespan=lifespan if reap else None)
    app.state.service, app.state.exposed, app.state.metrics = service, exposed, metrics.Metrics(service)
    app.state.event_poller = EventPoller(service)
    app.add_middleware(Guard, service=service, exposed=exposed)
    app.add_middleware(metrics.RequestTimer, metrics=app.state.metrics)
    problems.install(app)
    for topic in _TOPICS:
        app.include_router(topic.router, responses=problems.RESPONSES, dependencies=[Depends(access.by_method)])
    app.include_router(boards.router)
    return app
