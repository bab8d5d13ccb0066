"""/v1/history"""

from collections.abc import Generator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from db import history
from service.api.access import Admin
from service.api.parameters import PRINTABLE, TheService
from service.api.spooling import spooled
from service.errors import Conflict
from service.history import exporting, pruning, spreadsheet
from service.history.importing import Imported, import_history
from service.lookup import find_job, find_workload

router = APIRouter(prefix="/v1/history", tags=["history"])

_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_Name = Annotated[str, Field(max_length=300, pattern=PRINTABLE)]
_FILE: dict[str, Any] = {"schema": {"type": "string", "format": "binary"}}


@router.get("", response_class=StreamingResponse, responses={200: {"content": dict.fromkeys(_TYPES.values(), _FILE)}})
async def export_history(
    service: TheService,
    request: Request,
    format: Literal["jsonl", "csv"] = "jsonl",
    workload_hash: Annotated[list[_Name] | None, Query(max_length=1000)] = None,
    job: _Name | None = None,
) -> StreamingResponse:
    """JSON lines hold ended jobs, their trials, and the bests with their binaries. CSV has a row for each trial."""

    def chunks() -> Generator[bytes, None, None]:
        with service.read() as session:
            hashes = [find_workload(session, one).hash for one in workload_hash or ()]
            named = find_job(session, job) if job else None
            if named and not named.ended and format == "jsonl":
                raise Conflict(f"job {job} has not ended, so it can be exported only as CSV")
            job_ids = history.job_ids(session, hashes, named.id if named else None, live_too=format == "csv")
            yield from map(str.encode, (spreadsheet if format == "csv" else exporting).lines(session, job_ids))

    return await spooled(request, chunks(), _TYPES[format], f"ragtune-history.{format}")


@router.post("", openapi_extra={"requestBody": {"content": {_TYPES["jsonl"]: _FILE}}})
async def add_history(service: TheService, caller: Admin, request: Request, name: _Name = "the history") -> Imported:
    """Import an export, plain or in gzip. `name` is for messages. It holds native code, so this needs an admin."""
    return await run_in_threadpool(import_history, service, await request.body(), name, caller.name)


@router.post("/prune", response_model_exclude_none=True)
def prune_history(service: TheService, _: Admin, request: pruning.PruneRequest) -> pruning.Pruned:
    """Delete old jobs' trials and binaries, except any best, past or present, and each job's result."""
    return pruning.prune(service, request)
