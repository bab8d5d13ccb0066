"""Errors as RFC 9457 problem documents."""

from __future__ import annotations

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from ragtune.errors import InputError
from ragtune.validation import explain
from service.errors import Conflict, NotFound

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "A problem document", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, since the detail may quote text that is not valid Unicode.
    body = json.dumps({"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail})
    return Response(body, status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    for kind in (InputError, RequestValidationError, HTTPException, OperationalError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(_: Request, error: Exception) -> Response:
    match error:
        case NotFound():
            return problem(404, str(error))
        case Conflict():
            return problem(409, str(error))
        case InputError():
            return problem(422, str(error))
        case RequestValidationError() if error.errors()[0]["type"] == "json_invalid":
            return problem(400, f"the body is not valid JSON: {error.errors()[0]['ctx']['error']}")
        case RequestValidationError():
            return problem(422, explain([{**found, "loc": found["loc"][1:]} for found in error.errors()]))
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case OperationalError():
            return problem(503, f"the database is not available: {error.orig}")
    return problem(500, "the service failed; its log has the cause")
