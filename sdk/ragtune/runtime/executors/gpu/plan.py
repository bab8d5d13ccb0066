"""A GPU library: its source, and the plan by which its kernels are launched. It is stored as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ragtune.errors import BundleError

MAX_EXTENT = 1 << 28
"""Rows, segments or a scatter's entries in one call, and any size. Kernels count them, and add a few, in 32 bits."""
PRELUDE = "prelude"
"""The kernel that fills the tables. It reads only offsets."""
SCALAR_ROLES = ("step", "total", "size", "segments", "count", "run")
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
    scratch   the address of an intermediate
    tables    the address of `LaunchPlan.tables` rows of B + 1 int64, which the first kernel fills
    step      an int32: 1 if these offsets or indices are int32, 2 if they are int64
    total     an int32: the last of these offsets
    size      an int32: one of the signature's sizes
    segments  an int32: B
    entries   the address of a scatter's entries, of two int64 each
    count     an int32: how many those are
    merged    the address of as much memory again. After this launch, the two change roles
    run       an int32: the launch is made with `threads`, twice that, and so on, while this is below the count
    null      a null pointer
    """
    chunks: tuple[tuple[Extent, int], ...]
    """The blocks needed are the product of ceil(extent / chunk). With ragged chunks, more do no harm."""
    by_segment: bool
    """That is summed over the segments. Otherwise it is taken once, with the totals as extents."""
    entries: tuple[str, int] | None = None
    """A scatter, and a block's share. The chunks then count items for each of its entries, and not blocks."""
    spaced: bool = False
    """The one ragged extent needs total // chunk + B blocks, whatever the lengths."""
    resident: int = 0
    """If not 0, the most blocks for each multiprocessor. They take all the pieces in turn."""
    packs: bool = False
    """It reads only weights, so for those that are bound its scratch can be kept."""


@dataclass(frozen=True)
class LaunchPlan:
    launches: tuple[Launch, ...]
    """In order, on one stream."""
    scratch: Mapping[str, tuple[Extent, ...]]
    """Each intermediate's shape in one segment, in words of 32 bits."""
    tables: int
    batch_wide: tuple[str, ...] = ()
    """The intermediates that all segments share."""
    entries: Mapping[str, tuple[Extent, ...]] = field(default_factory=dict)
    """The shape of each scatter's entries in one segment."""

    def to_json(self) -> dict[str, Any]:
        """An older release refuses a launch with a field that it does not know, so the unset ones are left out."""
        fields = asdict(self)
        for launch in fields["launches"]:
            for name in [name for name in ("entries", "spaced", "resident", "packs") if not launch[name]]:
                del launch[name]
        return fields

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> LaunchPlan:
        def launch(each: dict[str, Any]) -> Launch:
            pairs: dict[str, Any] = {key: tuple(map(tuple, each[key])) for key in ("arguments", "chunks")}
            pairs["entries"] = tuple(each["entries"]) if "entries" in each else None
            return Launch(**each | pairs)

        return LaunchPlan(
            launches=tuple(map(launch, fields["launches"])),
            scratch={name: tuple(shape) for name, shape in fields["scratch"].items()},
            tables=int(fields["tables"]),
            batch_wide=tuple(fields.get("batch_wide", ())),
            entries={name: tuple(shape) for name, shape in fields.get("entries", {}).items()},
        )


@dataclass(frozen=True)
class Compiled:
    """One CUDA kernel, for the library's own architecture."""

    cubin: bytes
    ptx: str


@dataclass(frozen=True)
class GpuImage:
    source: str
    """OpenCL C, or Triton. Release 0.1.0 wrote CUDA C++."""
    plan: LaunchPlan
    cubin: bytes = b""
    """That CUDA C++, compiled."""
    compiled: Mapping[str, Compiled] = field(default_factory=dict)
    """By kernel, for Triton."""

    def to_bytes(self) -> bytes:
        fields = {"source": self.source, "plan": self.plan.to_json(), "cubin": _as_text(self.cubin)}
        compiled = {name: {"cubin": _as_text(each.cubin), "ptx": each.ptx} for name, each in self.compiled.items()}
        return json.dumps(fields | ({"compiled": compiled} if compiled else {})).encode()

    @staticmethod
    def from_bytes(binary: bytes) -> GpuImage:
        try:
            fields = json.loads(binary)
            plan, cubin = LaunchPlan.from_json(fields["plan"]), base64.b64decode(fields["cubin"])
            kernels = fields.get("compiled", {}).items()
            compiled = {name: Compiled(base64.b64decode(each["cubin"]), str(each["ptx"])) for name, each in kernels}
            return GpuImage(str(fields["source"]), plan, cubin, compiled)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"the bundle's library is not a ragtune GPU kernel: {error!r}") from None


def _as_text(binary: bytes) -> str:
    return base64.b64encode(binary).decode()
