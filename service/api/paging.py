"""Lists come a page at a time. A cursor is the last item's key, so a late page costs no more than the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel

from ragtune.limits import MAX_PAGE

Item = TypeVar("Item")
Row = TypeVar("Row")
_Size = Annotated[int, Query(ge=1, le=MAX_PAGE)]
_CURSOR = "`next` from the last page."


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None


class _Limit:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.rows = limit + 1
        """How many to fetch. The last tells whether there is a next page."""

    def page(self, rows: Sequence[Row], key: Callable[[Row], object], view: Callable[[Row], Item]) -> Page[Item]:
        following = str(key(rows[self.limit - 1])) if len(rows) > self.limit else None
        return Page(items=[view(row) for row in rows[: self.limit]], next=following)


class _Window(_Limit):
    def __init__(
        self, cursor: Annotated[str, Query(pattern=r"^[0-9]{0,18}$", description=_CURSOR)] = "", limit: _Size = 100
    ) -> None:
        super().__init__(limit)
        self.cursor = int(cursor) if cursor else None


class _HashWindow(_Limit):
    def __init__(
        self, cursor: Annotated[str, Query(pattern=r"^([0-9a-f]{64})?$", description=_CURSOR)] = "", limit: _Size = 100
    ) -> None:
        super().__init__(limit)
        self.cursor = cursor or None


Window = Annotated[_Window, Depends(_Window)]
HashWindow = Annotated[_HashWindow, Depends(_HashWindow)]
