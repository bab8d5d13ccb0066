"""What the server takes on, and its refusal of the rest."""

from __future__ import annotations

from dataclasses import dataclass

from ragtune.errors import RagtuneError

STALL_SECONDS = 30.0
"""For a body to arrive, as it holds a place in the queue meanwhile; and for a client to read more of its answer."""


@dataclass(frozen=True)
class Limits:
    batch_tokens: int = 4096
    """In one call of the model. A longer sequence runs alone."""
    queue: int = 512
    """Requests that have begun and have no answer yet."""
    inputs: int = 2048
    body_bytes: int = 2 << 20


class Refusal(RagtuneError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
