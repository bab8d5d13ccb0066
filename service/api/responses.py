"""Answers that a client may keep, and ask about with If-None-Match."""

from __future__ import annotations

import hashlib
from typing import IO, Any

from fastapi import Request, Response

from service.api.spooling import Download

_CHUNK_BYTES = 1 << 20
BUNDLE_TYPE = "application/zip"
BUNDLE_ROUTE: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {BUNDLE_TYPE: {}}}}}


def tagged(request: Request, body: bytes, media_type: str) -> Response:
    headers = _validators(hashlib.sha256(body).hexdigest())
    return _unchanged(request, headers) or Response(body, headers=headers, media_type=media_type)


def bundle_file(request: Request, bundle: IO[bytes], kind: str) -> Response:
    """It closes the file."""
    bundle.seek(0)
    digest = hashlib.sha256()
    while chunk := bundle.read(_CHUNK_BYTES):
        digest.update(chunk)
    headers = _validators(digest.hexdigest())
    if unchanged := _unchanged(request, headers):
        bundle.close()
        return unchanged
    response = Download(bundle, BUNDLE_TYPE, f"{kind}.ragtune", _CHUNK_BYTES)
    response.headers.update(headers)
    return response


def _validators(digest: str) -> dict[str, str]:
    return {"ETag": f'"{digest}"', "Cache-Control": "no-cache"}


def _unchanged(request: Request, headers: dict[str, str]) -> Response | None:
    held = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    return Response(status_code=304, headers=headers) if held & {headers["ETag"], "*"} else None
