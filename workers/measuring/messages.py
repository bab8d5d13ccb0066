"""The values that pass between a worker and its measuring child."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ragtune.errors import RagtuneError
from ragtune.runtime.target import Target

if TYPE_CHECKING:
    from ragtune import Workload


class Interrupted(RagtuneError):
    """`Measurer.interrupt` ended the call. It says nothing about the schedule."""


@dataclass(frozen=True)
class Task:
    """Batches and inputs follow from the workload alone, so trials of different jobs compare."""

    workload: Workload
    target: Target
    threads: int = 1


@dataclass(frozen=True)
class Limits:
    build_seconds: float = 120.0
    call_seconds: float = 5.0
    """For one call of a small kernel. Calls with more work get more."""
    memory_bytes: int | None = None
    """The child's resident memory. None is four fifths of the device's."""


@dataclass(frozen=True)
class Built:
    bundle: bytes
    phases: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checked:
    error: float
    """The largest difference from the float64 reference, as a share of the output's scale."""
    phases: dict[str, float] = field(default_factory=dict)
