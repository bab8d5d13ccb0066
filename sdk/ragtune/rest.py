"""The REST API's conventions, from the client's side: paths, queries, pages, event streams and bundles."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ragtune import files
from ragtune.connection import Connection, is_transient
from ragtune.errors import BundleError, InputError, ServiceError
from ragtune.labels import check_labels
from ragtune.records import Record
from ragtune.runtime.loading import read_any_bundle

RESTART_SECONDS = 60.0
"""How long a wait outlasts a service that has gone away."""
_RECONNECT_SECONDS = 0.5


def events(connection: Connection, path: str, query: dict[str, Any], after: int, endless: bool) -> Iterator[Record]:
    """A stream that breaks is resumed where it stopped. So is an `endless` one that the service ends."""
    heard_at = time.monotonic()
    while True:
        try:
            with connection.stream("GET", path, params=query, headers={"Last-Event-ID": str(after)}) as response:
                try:
                    for message in _messages(response.iter_lines()):
                        if "data" in message:
                            after = int(message["id"])
                            yield Record(id=after, event=message["event"], data=json.loads(message["data"]))
                finally:
                    heard_at = time.monotonic()
            if not endless:
                return
        except ServiceError as error:
            if not is_transient(error) or time.monotonic() > heard_at + RESTART_SECONDS:
                raise
        time.sleep(_RECONNECT_SECONDS)


def latest_event_id(connection: Connection, path: str) -> int:
    """A stream that is asked for without an id sends this first."""
    with connection.stream("GET", path) as response:
        for message in _messages(response.iter_lines()):
            if "id" in message:
                return int(message["id"])
    raise ServiceError(f"{connection.url} is not a ragtune service: its answer is not a stream of events", 200)


def _messages(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    fields: dict[str, str] = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield fields
            fields = {}


def items(connection: Connection, path: str, query: dict[str, Any]) -> Iterator[Record]:
    cursor: str | None = ""
    while cursor is not None:
        page = connection.json("GET", path, params={**query, "cursor": cursor})
        yield from map(Record, page["items"])
        cursor = page["next"]


def save_bundle(connection: Connection, route: str, query: dict[str, Any], path: files.FilePath) -> Path:
    with files.replacing(path) as scratch:
        connection.download(route, scratch, params=query)
        try:
            read_any_bundle(scratch)  # A damaged download is an error now, not when it is loaded.
        except BundleError as error:
            raise BundleError(str(error).replace(str(scratch), "the bundle")) from None
    return Path(path)


def given(**query: Any) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[-200:]


def segment(text: object, what: str = "a job's id or a workload's hash") -> str:
    if not isinstance(text, str) or not (text.isascii() and text.isalnum()):
        raise InputError(f"{text!r} is not {what}")
    return text


def json_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request's options. Unlike httpx's `json`, this takes NumPy's numbers."""
    return {"content": json.dumps(fields, default=plain), "headers": {"Content-Type": "application/json"}}


def raw_body(content: bytes | Iterable[bytes]) -> dict[str, Any]:
    """A request's options."""
    return {"content": content, "headers": {"Content-Type": "application/octet-stream"}}


def plain(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(f"a request cannot hold a {type(value).__name__}")


def label_filter(labels: Mapping[str, str] | None) -> dict[str, list[str]]:
    pairs = check_labels({} if labels is None else labels).items()
    return {"label": [f"{key}={value}" for key, value in pairs]}


def device_path(name: str) -> str:
    return "/v1/devices/" + quote(name, safe="").replace(".", "%2E")
