"""What several routes take."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from ragtune.limits import MAX_THREADS
from service.context import Service

PRINTABLE = r"^[^\x00-\x1f]*$"
"""PostgreSQL cannot take a NUL, even in a query."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
Key = Annotated[str, Path(max_length=200, pattern=PRINTABLE)]
RowId = Annotated[int, Path(ge=1, lt=2**63)]
Threads = Annotated[int | None, Query(ge=1, le=MAX_THREADS)]
