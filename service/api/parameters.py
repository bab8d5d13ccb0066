"""What several routes take."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from db.jobs import LabelFilter
from ragtune.labels import parse_label
from ragtune.limits import MAX_LABELS, MAX_THREADS
from service.context import Service

PRINTABLE = r"^[^\x00-\x1f]*$"
"""PostgreSQL cannot take a NUL, even in a query."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _labels(
    label: Annotated[
        list[str] | None, Query(max_length=MAX_LABELS, description="KEY=VALUE. It repeats, and all must match.")
    ] = None,
) -> LabelFilter:
    return [parse_label(text) for text in label or ()]


Labelled = Annotated[LabelFilter, Depends(_labels)]
TheService = Annotated[Service, Depends(_service)]
Key = Annotated[str, Path(max_length=200, pattern=PRINTABLE)]
RowId = Annotated[int, Path(ge=1, lt=2**63)]
Threads = Annotated[int | None, Query(ge=1, le=MAX_THREADS)]
