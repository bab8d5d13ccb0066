"""The FastAPI application."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI

from ragtune.version import VERSION
from service.api import access, boards, devices, events, health, jobs, problems, workloads
from service.api.guard import Guard
from service.context import Service
from service.jobs import reaper

_TOPICS = (jobs, events, workloads, devices, health)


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
    app.state.service = service
    app.add_middleware(Guard, service=service, exposed=exposed)
    problems.install(app)
    for topic in _TOPICS:
        app.include_router(topic.router, responses=problems.RESPONSES, dependencies=[Depends(access.by_method)])
    app.include_router(boards.router)
    return app
