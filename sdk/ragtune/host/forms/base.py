"""What every form has."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from ragtune.host.tasks import Tasks
from ragtune.validation import Counted

Route = Callable[[Tasks, Any], Awaitable[Any]]
"""From the JSON of a request to that of its answer, which may hold NumPy's arrays."""


@dataclass(frozen=True)
class Form:
    routes: Mapping[str, Route]
    """By path. All are POSTs."""
    invalid_status: int
    error: Callable[[int, str], dict[str, Any]]
    """The body for a status and its cause."""


class Body(Counted):
    """A field that is not built is refused. Texts are `Any`, since `Tasks` checks them and names the faulty one."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    """Any name will do: the server has one model."""
