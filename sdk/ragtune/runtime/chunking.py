"""How a batch is cut on its way through a model."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from ragtune.runtime.manifest import Frozen

CHUNK_TOKENS = 384


class Chunking(Frozen):
    """Its fields are knobs of a model's schedule."""

    chunk_tokens: Annotated[int, Field(strict=True, ge=1, le=1 << 20)] = CHUNK_TOKENS
    """For each thread. Fewer stream the weights from memory more often, and more push tokens out of cache."""
    threads_take: Literal["chunks", "kernels"] = "chunks"
    """A chunk each where the batch divides evenly, which needs no waiting; or always a share of each kernel."""
