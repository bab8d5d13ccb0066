"""/v1/workloads"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from sqlalchemy import Connection
from sqlalchemy.orm import Session

import ragtune
from db import workloads
from db.models import Workload
from service import results
from service.api.parameters import PRINTABLE, Key, TheService, Threads
from service.api.responses import BUNDLE_ROUTE, bundle_file, tagged
from service.lookup import find_workload
from service.views import BestView, WorkloadView

router = APIRouter(prefix="/v1/workloads", tags=["workloads"])

_Device = Annotated[str, Field(pattern=PRINTABLE, description="The name of a board or of a class.")]


def _view(stored: Workload) -> WorkloadView:
    return WorkloadView(hash=stored.hash, operator_hash=stored.operator_hash, **workloads.to_json(stored))


@router.post("")
def store_workload(service: TheService, workload: ragtune.Workload) -> WorkloadView:
    """Make a workload known without tuning it, so that `best` can answer from the nearest tuned one."""
    with service.write() as session:
        return _view(workloads.put(session, workload))


@router.get("/{hash}")
def get_workload(service: TheService, hash: Key) -> WorkloadView:
    with service.read() as session:
        return _view(find_workload(session, hash))


@router.get("/{hash}/best", response_model=BestView)
def get_best(
    service: TheService,
    hash: Key,
    request: Request,
    device: _Device | None = None,
    threads: Threads = None,
    predict: Annotated[bool, Query(description="If it was never tuned, give the cost model's choice.")] = False,
) -> Response:
    def look_up(connection: Connection) -> BestView:
        # A served row and its trial never change, so these few queries need no snapshot.
        with Session(connection) as session:
            return results.best_of(session, find_workload(session, hash), device, threads, predict)

    best = service.database.glance(look_up)
    return tagged(request, best.model_dump_json().encode(), "application/json")


@router.get("/{hash}/bundle", **BUNDLE_ROUTE)
def get_bundle(
    service: TheService,
    hash: Key,
    request: Request,
    device: Annotated[list[_Device] | None, Query()] = None,
    threads: Threads = None,
) -> Response:
    """The `.ragtune` file. `device` repeats; without it, the file holds every class that has a result."""
    with service.read() as session:
        workload = find_workload(session, hash)
        bundle = results.bundle_of_workload(session, workload, list(filter(None, device or ())), threads)
        return bundle_file(request, bundle, workload.kind)
