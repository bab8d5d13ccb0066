"""The routes, and what is refused before any of them runs."""

from __future__ import annotations

import asyncio
import functools
import hmac
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from ragtune import network
from ragtune.errors import InputError
from ragtune.host.forms import cohere, openai, tei
from ragtune.host.forms.base import Form, Route
from ragtune.host.limits import STALL_SECONDS, Refusal
from ragtune.host.state import Host
from ragtune.validation import explain

log = logging.getLogger("ragtune.host")

_Endpoint = Callable[[Request], Awaitable[Response]]
_JSON = "application/json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def create_app(host: Host, api_key: str | None, exposed: bool) -> FastAPI:
    """`exposed` is whether the server listens beyond loopback."""

    def admit(request: Request) -> None:
        headers = dict(request.headers.items())  # Starlette's own lookups each read them all.
        if api_key:
            if not hmac.compare_digest(network.bearer_of(headers).encode(), api_key.encode()):
                raise Refusal(401, "this server needs its API key: send the header Authorization: Bearer KEY")
        elif network.is_from_a_foreign_page(headers):
            raise Refusal(403, "requests from other sites' pages are refused")
        elif not exposed and not network.names_loopback(headers):
            raise Refusal(
                403, "with no --api-key, the Host must be this machine's loopback: use 127.0.0.1 or localhost"
            )

    def guarded(path: str, form: Form, answer: Callable[[Request], Awaitable[Any]]) -> _Endpoint:
        async def endpoint(request: Request) -> Response:
            started = time.perf_counter()
            try:
                admit(request)
                response = Response(to_json(await answer(request), fallback=np.ndarray.tolist), media_type=_JSON)
            except Exception as error:
                response = _error_response(error, form)
            host.metrics.requests.labels(path, response.status_code).observe(time.perf_counter() - started)
            return response

        return endpoint

    async def lengths(request: Request) -> Any:
        if not host.batcher.lengths.calls:
            raise Refusal(404, "no lengths are recorded yet: the model has had no request")
        return host.batcher.lengths.shapes()

    async def info(request: Request) -> Any:
        return host.info()

    async def health(request: Request) -> Response:
        return Response(b'{"status":"ok"}', media_type=_JSON)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(host.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # Each form checks its own bodies and has its own errors, so these are plain routes, which also cost the least.
    app = FastAPI(title="ragtune host", openapi_url=None)
    for form in (openai.FORM, tei.FORM, cohere.FORM):
        for path, route in form.routes.items():
            app.add_route(path, guarded(path, form, functools.partial(_queued, host, route)), ["POST"])
    app.add_route("/lengths", guarded("/lengths", tei.FORM, lengths))
    app.add_route("/info", guarded("/info", tei.FORM, info))
    app.add_route("/health", health)
    app.add_route("/metrics", metrics)
    return app


async def _queued(host: Host, route: Route, request: Request) -> Any:
    if host.pending >= host.limits.queue:
        raise Refusal(429, f"the queue is at its limit of {host.limits.queue:,} requests: try again soon")
    host.pending += 1
    try:
        fields = await _fields(request, host.limits.body_bytes)
        return await _unless_left(request, route(host.tasks, fields))
    finally:
        host.pending -= 1


async def _unless_left(request: Request, answer: Awaitable[Any]) -> Any:
    """Clients that time out and ask again would otherwise fill the queue with work that nobody wants."""

    async def watch() -> None:
        await request.receive()  # After the body, only the end of the connection can come.
        wanted.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as wanted:
            return await answer
    except TimeoutError:
        raise Refusal(499, "the client left before its answer was ready") from None
    finally:
        watching.cancel()


async def _fields(request: Request, limit: int) -> Any:
    too_large = f"the body is larger than the limit of {limit:,} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise Refusal(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise Refusal(413, too_large)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the whole body did not arrive within {STALL_SECONDS:g} s") from None
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None


def _error_response(error: Exception, form: Form) -> Response:
    match error:
        case Refusal():
            status, message = error.status, str(error)
        case ValidationError():
            status, message = form.invalid_status, explain(error.errors())
        case InputError():
            status, message = form.invalid_status, str(error)
        case _:
            log.error("a request failed", exc_info=error)
            status, message = 500, "the server failed on this request: its log has the cause"
    return Response(json.dumps(form.error(status, message)), status, _HEADERS.get(status), _JSON)
