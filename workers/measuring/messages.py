"""The values that pass between a worker and its measuring child."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ragtune.errors import RagtuneError
from ragtune.runtime.target import Target
from tuner.space import Schedule
from tuner.trial import Failure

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
    """A child's resident memory. None is four fifths of the device's."""


@dataclass(frozen=True)
class Built:
    bundle: bytes
    phases: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checked:
    error: float
    """The largest difference from the float64 reference, as a share of the output's scale."""
    phases: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildRequest:
    task: Task
    schedule: Schedule
    target: Target
    limits: Limits


@dataclass(frozen=True)
class ImplementRequest:
    """Synthesise an FPGA's bundle."""

    bundle: bytes


@dataclass(frozen=True)
class RunRequest:
    """The answer is a `Measurement` for each bundle, relative to the first, or a `Checked` if nothing is timed."""

    task: Task
    bundles: tuple[bytes, ...]
    purpose: Literal["check", "trial", "final"]
    limits: Limits
    memory_bytes: int


@dataclass(frozen=True)
class Step:
    """The child says what it is about to do. It is killed if it is silent for longer than `seconds`."""

    doing: str
    seconds: float
    bundle: int | None = None
    """Which bundle of the request is to blame if this goes wrong."""
    waiting_for: str = ""
    """What holds it up, for the user to read."""


@dataclass(frozen=True)
class Blame:
    failure: Failure
    bundle: int | None


Announce = Callable[[Step], None]
