"""What is refused before any route runs: foreign web pages, and bodies past the limit.

A service on loopback is open to local programs. A web page can make a browser call it too, so:
- `Host` must be a loopback name, which stops a foreign name that resolves to this machine;
- `Origin`, if there is one, must be the service's own;
- a body must have a type that a form cannot send.
"""

from __future__ import annotations

import re

from fastapi import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ragtune.limits import MAX_BODY_BYTES
from service.api.problems import problem
from service.network import is_loopback

_BODY_TYPES = ("application/json", "application/octet-stream")
_HOST = re.compile(r"(?:\[(?P<bracketed>[^]]+)\]|(?P<plain>[^:]+))(?::\d+)?")
_TOO_LARGE = f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := _refusal(scope)):
            await refusal(scope, receive, send)
            return
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        await self.app(scope, receive_within_limit, send)


def _refusal(scope: Scope) -> Response | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    parts = _HOST.fullmatch(host)
    if not parts or not is_loopback(parts["bracketed"] or parts["plain"]):
        return problem(403, f"the Host {host!r} is not this machine's loopback: use 127.0.0.1 or localhost")
    own = f"{scope['scheme']}://{host}"
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if headers.get("origin", own) != own or (is_foreign and headers.get("sec-fetch-mode") != "navigate"):
        return problem(403, "requests from other sites' pages are refused")
    length = int(headers.get("content-length", "0"))
    if length > MAX_BODY_BYTES:
        return problem(413, _TOO_LARGE)
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if (length or "transfer-encoding" in headers) and kind not in _BODY_TYPES:
        return problem(415, "send the body with Content-Type: application/json")
    return None
