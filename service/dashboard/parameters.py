"""What the dashboard's routes take."""

from typing import Annotated

from fastapi import Query

from service.api.parameters import PRINTABLE

Words = Annotated[str, Query(max_length=200, pattern=PRINTABLE)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=100)]
