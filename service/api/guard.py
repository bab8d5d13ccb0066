"""What is refused before any route runs: callers without a token or past their rate, foreign pages, large bodies.

A service on loopback with no token yet is open to local programs. A web page can make a browser call it too, so:
- `Host` must be a loopback name, which stops a foreign name that resolves to this machine;
- `Origin`, if there is one, must be the service's own;
- a body must have a type that a form cannot send.
"""

from __future__ import annotations

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from db.engine import AWAY
from ragtune import network
from ragtune.limits import MAX_BODY_BYTES, MAX_MODEL_BYTES
from service.api import access
from service.api.problems import database_away, problem
from service.api.rates import Rates
from service.context import Service

_BODY_TYPES = ("application/json", "application/octet-stream", "application/x-ndjson", "application/zip")
_NO_TOKEN = "this service needs a token: give --token, or set RAGTUNE_TOKEN; `ragtune token create` makes one"


class Guard:
    def __init__(self, app: ASGIApp, service: Service, exposed: bool) -> None:
        """`exposed` is whether the service listens beyond loopback."""
        self.app, self._service, self._exposed = app, service, exposed
        self._rates = Rates(service.settings.rate_limit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := await self._refusal(scope)):
            await refusal(scope, receive, send)
            return
        received, limit = 0, _limit_of(scope)

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, _too_large(limit))
            return message

        await self.app(scope, receive_within_limit, send)

    async def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if network.is_from_a_foreign_page(headers):
            return problem(403, "requests from other sites' pages are refused")
        try:
            return await self._refusal_of_caller(scope, headers) or _refusal_of_body(scope, headers)
        except AWAY as error:
            return database_away(error)

    async def _refusal_of_caller(self, scope: Scope, headers: Headers) -> Response | None:
        host, is_local_name = headers.get("host", ""), network.names_loopback(headers)
        is_api = scope["path"].startswith("/v1/")
        if not is_api and (is_local_name or self._exposed):
            return None
        secret = network.bearer_of(headers)
        caller = await run_in_threadpool(access.identify, self._service, secret, self._exposed)
        if caller is access.OPEN and not is_local_name:
            return problem(403, f"the Host {host!r} is not this machine's loopback: use 127.0.0.1 or localhost")
        if not is_api:
            return None
        spender = caller.token_id if caller else (scope.get("client") or ("",))[0]
        if spender is not None and not self._rates.admit(spender):
            limit = f"the limit is {self._rates.per_second:g} requests a second: slow down"
            return problem(429, limit, {"Retry-After": "1"})
        if caller is None:
            detail = "the token is unknown here, or has been revoked" if secret else _NO_TOKEN
            return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        scope.setdefault("state", {})["caller"] = caller
        return None


def _is_a_model(scope: Scope) -> bool:
    return (scope.get("method"), scope.get("path")) == ("POST", "/v1/models")


def _limit_of(scope: Scope) -> int:
    return MAX_MODEL_BYTES if _is_a_model(scope) else MAX_BODY_BYTES


def _too_large(limit: int) -> str:
    return f"the body is larger than the limit of {limit >> 20} MiB"


def _refusal_of_body(scope: Scope, headers: Headers) -> Response | None:
    length = int(headers.get("content-length", "0"))
    if length > _limit_of(scope):
        return problem(413, _too_large(_limit_of(scope)))
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if (length or "transfer-encoding" in headers) and kind not in _BODY_TYPES:
        wanted = "application/octet-stream" if scope["path"].startswith("/v1/models") else "application/json"
        return problem(415, f"send the body with Content-Type: {wanted}")
    return None
