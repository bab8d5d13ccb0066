"""Lists come a page at a time. A cursor is the last item's key, so a late page costs no more than the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel

from ragtune.limits import MAX_PAGE

Item = TypeVar("Item")
Row = TypeVar("Row")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None


class _Window:
    def __init__(
        self,
        cursor: Annotated[str, Query(pattern=r"^[0-9]{0,18}$", description="`next` from the last page.")] = "",
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    ) -> None:
        self.cursor = int(cursor) if cursor else None
        self.limit = limit
        self.rows = limit + 1
        """How many to fetch. The last tells whether there is a next page."""

    def page(self, rows: Sequence[Row], key: Callable[[Row], int | None], view: Callable[[Row], Item]) -> Page[Item]:
        following = str(key(rows[self.limit - 1])) if len(rows) > self.limit else None
        return Page(items=[view(row) for row in rows[: self.limit]], next=following)


Window = Annotated[_Window, Depends(_Window)]
