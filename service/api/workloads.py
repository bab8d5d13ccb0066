"""/v1/workloads"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import Connection
from sqlalchemy.orm import Session

import ragtune
from db import bests, finding, workloads
from db.models import Workload
from service import results
from service.api.paging import HashWindow, Page
from service.api.parameters import PRINTABLE, Key, Labelled, TheService, Threads
from service.api.responses import BUNDLE_ROUTE, bundle_file, tagged
from service.lookup import find_workload
from service.promotion import ChangeView
from service.views import BestView, WorkloadView, copied

router = APIRouter(prefix="/v1/workloads", tags=["workloads"])

_Device = Annotated[str, Field(pattern=PRINTABLE, description="The name of a board or of a class.")]


class WorkloadRow(BaseModel):
    """A workload without its shapes, which may be megabytes."""

    hash: str
    operator_hash: str
    operator: dict[str, Any]
    model_name: str | None
    created_at: datetime
    jobs: Annotated[int, Field(description="How many have been submitted for it.")]
    bests: Annotated[list[ChangeView], Field(description="What is served, for each device class and thread count.")]


def row_maker(session: Session, found: Sequence[Workload]) -> Callable[[Workload], WorkloadRow]:
    """For any of these workloads. Three queries serve them all."""
    hashes = [workload.hash for workload in found]
    counts, names = finding.job_counts(session, hashes), finding.model_names(session, found)
    served = defaultdict(list)
    for best in bests.by_place(bests.of_workloads(session, hashes)):
        served[best.workload_hash].append(ChangeView.of(best))

    def row(one: Workload) -> WorkloadRow:
        derived = {"model_name": names.get(one.hash), "jobs": counts.get(one.hash, 0), "bests": served[one.hash]}
        return WorkloadRow(**copied(one, WorkloadRow, **derived))

    return row


def _view(stored: Workload) -> WorkloadView:
    return WorkloadView(hash=stored.hash, operator_hash=stored.operator_hash, **workloads.to_json(stored))


@router.post("")
def store_workload(service: TheService, workload: ragtune.Workload) -> WorkloadView:
    """Make a workload known without tuning it, so that `best` can answer from the nearest tuned one."""
    with service.write() as session:
        return _view(workloads.put(session, workload))


@router.get("")
def list_workloads(
    service: TheService,
    window: HashWindow,
    labels: Labelled,
    kind: Annotated[str | None, Query(pattern=PRINTABLE, description="The operator's.")] = None,
) -> Page[WorkloadRow]:
    """Newest first. With `label`, those that a job with these labels was submitted for."""
    with service.read() as session:
        before = find_workload(session, window.cursor) if window.cursor else None
        found = finding.workloads(session, window.rows, kind=kind, labels=labels, before=before)
        return window.page(found, lambda workload: workload.hash, row_maker(session, found))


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
