"""Answers that a client may keep, and ask about with If-None-Match."""

from __future__ import annotations

import hashlib
from typing import Any

from fastapi import Request, Response

BUNDLE_TYPE = "application/zip"
BUNDLE_ROUTE: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {BUNDLE_TYPE: {}}}}}


def tagged(request: Request, body: bytes, media_type: str) -> Response:
    headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "Cache-Control": "no-cache"}
    held = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if held & {headers["ETag"], "*"}:
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type=media_type)


def bundle_file(request: Request, bundle: bytes, kind: str) -> Response:
    response = tagged(request, bundle, BUNDLE_TYPE)
    response.headers["Content-Disposition"] = f'attachment; filename="{kind}.ragtune"'
    return response
