"""/v1/history"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from db import history
from service.api.access import Admin
from service.api.jobs import find_job
from service.api.parameters import PRINTABLE, TheService
from service.api.workloads import find_workload
from service.errors import Conflict
from service.history import exporting, pruning, spreadsheet
from service.history.importing import Imported, import_history

router = APIRouter(prefix="/v1/history", tags=["history"])

_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_CHUNK_CHARACTERS = 1 << 18
_Name = Annotated[str, Field(max_length=300, pattern=PRINTABLE)]
_FILE: dict[str, Any] = {"schema": {"type": "string", "format": "binary"}}


@router.get("", response_class=StreamingResponse, responses={200: {"content": dict.fromkeys(_TYPES.values(), _FILE)}})
def export_history(
    service: TheService,
    format: Literal["jsonl", "csv"] = "jsonl",
    workload_hash: Annotated[list[_Name] | None, Query(max_length=1000)] = None,
    job: _Name | None = None,
) -> StreamingResponse:
    """JSON lines hold ended jobs, their trials, and the bests with their binaries. CSV has a row for each trial."""
    with service.read() as session:
        hashes = [find_workload(session, one).hash for one in workload_hash or ()]
        if job and not find_job(session, job).ended and format == "jsonl":
            raise Conflict(f"job {job} has not ended, so it can be exported only as CSV")

    def chunks() -> Iterator[str]:
        with service.read() as session:
            job_ids, held, size = history.job_ids(session, hashes, job, live_too=format == "csv"), [], 0
            for line in (spreadsheet if format == "csv" else exporting).lines(session, job_ids):
                held.append(line)
                if (size := size + len(line)) > _CHUNK_CHARACTERS:
                    yield "".join(held)
                    held, size = [], 0
            yield "".join(held)

    headers = {"Content-Disposition": f'attachment; filename="ragtune-history.{format}"'}
    return StreamingResponse(chunks(), media_type=_TYPES[format], headers=headers)


@router.post("", openapi_extra={"requestBody": {"content": {_TYPES["jsonl"]: _FILE}}})
async def add_history(service: TheService, caller: Admin, request: Request, name: _Name = "the history") -> Imported:
    """Import an export, plain or in gzip. `name` is for messages. It holds native code, so this needs an admin."""
    return await run_in_threadpool(import_history, service, await request.body(), name, caller.name)


@router.post("/prune")
def prune_history(service: TheService, _: Admin, request: pruning.PruneRequest) -> pruning.Pruned:
    """Delete old jobs' trials and binaries, except any best, past or present, and each job's result."""
    return pruning.prune(service, request)
