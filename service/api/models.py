"""/v1/models, and a model job's kernels."""

import asyncio
import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from db import uploads
from ragtune.calibration import parse_samples
from ragtune.columns import ColumnError, listing
from ragtune.errors import InputError
from ragtune.texts import parse_texts
from service.api.access import User
from service.api.paging import Page, Window
from service.api.parameters import PRINTABLE, Key, TheService
from service.context import Service
from service.errors import NotFound
from service.lookup import find_job
from service.models.importing import IMPORTS, add_texts, add_variant, import_upload
from service.models.variants import find_upload, graph_of
from service.models.views import CalibrationView, ModelView, ProfileView, TextsView
from service.policies import job_policy

router = APIRouter(prefix="/v1", tags=["models"])

_FILE: dict[str, Any] = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.post("/models", status_code=201, openapi_extra={"requestBody": {"content": _FILE}})
async def upload_model(
    service: TheService,
    caller: User,
    request: Request,
    response: Response,
    name: Annotated[str, Query(max_length=200, pattern=PRINTABLE, description="For people to know it by.")] = "",
) -> ModelView:
    """The body is an ONNX file, or a zip of a model's folder. The answer comes when it is imported: 200 if it was."""
    with tempfile.TemporaryDirectory(prefix="ragtune-upload-") as folder:
        digest = await _receive(request, Path(folder, "upload"))
        work = IMPORTS.submit(import_upload, service, Path(folder), digest, name or digest[:12], caller.name)
        response.status_code = 201 if await asyncio.wrap_future(work) else 200
    response.headers["Location"] = f"/v1/models/{digest}"

    def view() -> ModelView:
        with service.read() as session:
            return ModelView.of(find_upload(session, digest))

    return await run_in_threadpool(view)


async def _receive(request: Request, path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        async for chunk in request.stream():
            digest.update(chunk)
            file.write(chunk)
        if not file.tell():
            raise InputError("the body is empty: send an ONNX file, or a zip of the model's folder")
    return digest.hexdigest()


@router.get("/models")
def list_models(service: TheService, window: Window) -> Page[ModelView]:
    """Newest first."""
    with service.read() as session:
        start = window.cursor or 0
        found = uploads.page(session, start, window.rows)
        following = str(start + window.limit) if len(found) > window.limit else None
        return Page(items=[ModelView.of(upload) for upload in found[: window.limit]], next=following)


@router.get("/models/{digest}")
def get_model(service: TheService, digest: Key) -> ModelView:
    with service.read() as session:
        upload = find_upload(session, digest.lower())
        if not uploads.is_whole(session, upload.digest):
            raise NotFound(f"part of the model {upload.name} is missing from the database: upload it again")
        return ModelView.of(upload)


@router.post("/models/{digest}/calibrations", openapi_extra={"requestBody": {"content": _FILE}})
async def calibrate_model(
    service: TheService,
    digest: Key,
    request: Request,
    name: Annotated[str, Query(max_length=300, pattern=PRINTABLE, description="For messages.")] = "the samples",
) -> CalibrationView:
    """Pick int8 scales from samples: a text a line, a JSON list or an .npz file. `digest` goes into the operator."""

    def work(data: bytes) -> CalibrationView:
        operator = {"digest": digest.lower(), "precision": "int8", "calibration": parse_samples(data, name).digest}
        add_variant(service, operator, data)
        with service.read() as session:
            return CalibrationView(digest=operator["calibration"], layers=graph_of(session, operator).steps.calibration)

    return await asyncio.wrap_future(IMPORTS.submit(work, await request.body()))


@router.post("/models/{digest}/texts", openapi_extra={"requestBody": {"content": _FILE}})
async def upload_texts(
    service: TheService,
    digest: Key,
    request: Request,
    name: Annotated[str, Query(max_length=300, pattern=PRINTABLE, description="The file's.")] = "the list of texts",
    column: Annotated[list[str] | None, Query(description="Their column. A second makes pairs.")] = None,
) -> TextsView:
    """Keep texts for a model: one a line, CSV, JSON, JSON lines or Parquet. `digest` is the operator's `texts`."""
    try:
        return await receive_texts(service, digest, request, name, column or ())
    except ColumnError as error:
        advice = f"choose with ?column= from {listing(error.choices)}" if error.choices else "leave ?column= out"
        raise InputError(f"{error.cause}: {advice}") from None


async def receive_texts(
    service: Service, digest: str, request: Request, name: str, columns: Sequence[str]
) -> TextsView:
    """They are read first, so that a fault in the file is told without waiting for another's import."""
    samples = await run_in_threadpool(parse_texts, await request.body(), name, columns)
    return await asyncio.wrap_future(IMPORTS.submit(add_texts, service, digest.lower(), samples))


@router.get("/jobs/{id}/kernels")
def list_kernels(service: TheService, id: Key) -> Page[ProfileView]:
    """For each device class of a model's job: its time by kernel, and how it compares with the original."""
    with service.read() as session:
        job = find_job(session, id)
        return Page(items=job_policy(job.workload.operator).profiles(session, job), next=None)
