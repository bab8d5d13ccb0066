"""Errors as RFC 9457 problem documents."""

from __future__ import annotations

import errno
import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from db.blobs import MissingBlob
from db.engine import AWAY, advice_on
from ragtune.errors import InputError
from ragtune.validation import explain
from service.errors import Conflict, Forbidden, NotFound

log = logging.getLogger(__name__)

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


def database_away(error: Exception) -> Response:
    """The cause names hosts and users, so it goes to the log alone."""
    log.warning("the database is not available: %s", getattr(error, "orig", error))
    return problem(503, advice_on(error) or "the database is not available: try again", {"Retry-After": "1"})


def install(app: FastAPI) -> None:
    for kind in (InputError, MissingBlob, RequestValidationError, HTTPException, ClientDisconnect, *AWAY, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(_: Request, error: Exception) -> Response:
    match error:
        case NotFound():
            return problem(404, str(error))
        case Forbidden():
            return problem(403, str(error))
        case Conflict():
            return problem(409, str(error))
        case InputError():
            return problem(422, str(error))
        case MissingBlob():
            log.error("%s", error)
            return problem(410, str(error))
        case RequestValidationError() if error.errors()[0]["type"] == "json_invalid":
            return problem(400, f"the body is not valid JSON: {error.errors()[0]['ctx']['error']}")
        case RequestValidationError():
            return problem(422, explain([{**found, "loc": found["loc"][1:]} for found in error.errors()]))
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case ClientDisconnect():
            return problem(400, "the body was cut off")
        case _ if isinstance(error, AWAY):
            return database_away(error)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return problem(507, "the service's disk is full: free some space there, or set its TMPDIR")
    return problem(500, "the service failed; its log has the cause")
