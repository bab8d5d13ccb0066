"""A GPU library: its source, and the plan by which its kernels are launched. It is stored as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ragtune.errors import BundleError

MAX_EXTENT = 1 << 28
"""Rows or segments in one call, and any size. Kernels count them, and add a few, in 32 bits."""
Extent = int | str
"""A size, or a name from the signature's `offsets` or `sizes`."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    threads: int
    """In a block. Grids and blocks have one dimension."""
    shared_bytes: int
    arguments: tuple[tuple[str, str], ...]
    """Each is a role and a name.

    tensor    the address of an input or of a result
    offsets   the address of an offsets argument
    scratch   the address of an intermediate, of float32
    tables    the address of `LaunchPlan.tables` rows of B + 1 int64, which the first kernel fills
    step      an int32: 1 if these offsets or indices are int32, 2 if they are int64
    total     an int32: the last of these offsets
    size      an int32: one of the signature's sizes
    segments  an int32: B
    """
    chunks: tuple[tuple[Extent, int], ...]
    """The blocks needed are the product of ceil(extent / chunk). With ragged chunks, more do no harm."""
    by_segment: bool
    """That is summed over the segments. Otherwise it is taken once, with the totals as extents."""


@dataclass(frozen=True)
class LaunchPlan:
    launches: tuple[Launch, ...]
    """In order, on one stream."""
    scratch: Mapping[str, tuple[Extent, ...]]
    """Each intermediate's shape in one segment."""
    tables: int


@dataclass(frozen=True)
class GpuImage:
    source: str
    plan: LaunchPlan
    cubin: bytes = b""
    """For CUDA, the source compiled for the library's own architecture."""

    def to_bytes(self) -> bytes:
        fields = {"source": self.source, "plan": asdict(self.plan), "cubin": base64.b64encode(self.cubin).decode()}
        return json.dumps(fields).encode()

    @staticmethod
    def from_bytes(binary: bytes) -> GpuImage:
        try:
            fields = json.loads(binary)
            plan = fields["plan"]
            launches = tuple(
                Launch(**each | {key: tuple(map(tuple, each[key])) for key in ("arguments", "chunks")})
                for each in plan["launches"]
            )
            scratch = {name: tuple(shape) for name, shape in plan["scratch"].items()}
            cubin = base64.b64decode(fields["cubin"])
            return GpuImage(str(fields["source"]), LaunchPlan(launches, scratch, int(plan["tables"])), cubin)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"the bundle's library is not a ragtune GPU kernel: {error!r}") from None
