"""The page and its files. They hold no data, so they need no token."""

import functools
import gzip
from pathlib import Path

from fastapi import APIRouter, Request, Response

from service.api import access
from service.api.parameters import TheService
from service.api.responses import tagged
from service.errors import NotFound

router = APIRouter()

_STATIC = Path(__file__).with_name("static")
_PAGES = ("/", "/jobs", "/jobs/{key}", "/new", "/workloads", "/workloads/{key}", "/devices", "/history")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Vary": "Accept-Encoding",
}


@functools.cache
def _files() -> dict[str, Path]:
    return {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in _TYPES}


@functools.lru_cache(maxsize=64)
def _packed(content: bytes) -> bytes:
    return gzip.compress(content, 6, mtime=0)


@router.get("/static/{name:path}")
def get_file(request: Request, name: str) -> Response:
    if not (path := _files().get(name)):
        raise NotFound(f"the dashboard has no file {name!r}")
    content, packs = path.read_bytes(), "gzip" in request.headers.get("accept-encoding", "")
    response = tagged(request, _packed(content) if packs else content, _TYPES[path.suffix])
    response.headers.update(_HEADERS | ({"Content-Encoding": "gzip"} if packs else {}))
    return response


def get_page(request: Request) -> Response:
    return get_file(request, "index.html")


for _path in _PAGES:
    router.add_api_route(_path, get_page, methods=["GET", "HEAD"])


@router.get("/session")
def get_session(service: TheService, request: Request) -> dict[str, bool]:
    """Asked first, since a browser logs every 401 as an error."""
    return {"needs_token": access.identify(service, "", request.app.state.exposed) is None}
