"""The values that pass between a worker and its measuring child."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from measure.padding import NotMeasured
from measure.timing import Timing
from ragtune import Workload
from ragtune.errors import RagtuneError
from ragtune.runtime.target import Target
from tuner.space import Schedule
from tuner.trial import Failure, Measurement
from wire.messages import Findings


class Interrupted(RagtuneError):
    """`Measurer.interrupt` ended the call. It says nothing about the schedule."""


@dataclass(frozen=True)
class Task:
    """Batches and inputs follow from the workload alone, so trials of different jobs compare."""

    workload: Workload
    target: Target
    threads: int = 1
    device: str | None = None
    """Which of the machine's, such as `cuda:1`, if not the first of the target's back end."""

    @property
    def quality(self) -> float | None:
        """The least that a model must keep."""
        asked: float | None = self.workload.operator.canonical().get("quality")
        return asked

    @property
    def runs_on(self) -> str:
        return self.device or self.target.backend


@dataclass(frozen=True)
class Limits:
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


@dataclass(frozen=True)
class FinaliseRequest:
    task: Task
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
class PaddingRequest:
    """The answer is the time of a finalist on padded batches over its time on real ones, or a `NotMeasured`."""

    task: Task
    bundle: bytes
    timed: Measurement
    limits: Limits
    memory_bytes: int


@dataclass(frozen=True)
class RooflineRequest:
    task: Task
    bundle: bytes
    memory_bytes: int


@dataclass(frozen=True)
class PeerRequest:
    """The answer is the library's time over the bundle's, or a `NotMeasured`."""

    task: Task
    bundle: bytes
    library: str


@dataclass(frozen=True)
class ModelPaddingRequest:
    """As a `PaddingRequest`. The folder is a `ModelRequest`'s."""

    task: Task
    assembly: bytes
    timed: Measurement
    folder: Path


@dataclass(frozen=True)
class ModelRooflineRequest:
    task: Task
    assembly: bytes


@dataclass(frozen=True)
class ModelRequest:
    """The answer is a `ModelResult` for each assembly, with times relative to the first's."""

    task: Task
    assemblies: tuple[bytes, ...]
    folder: Path
    """It holds a file for each of the graph's `parameters`, `probes`, `held_out` and `searched`."""
    timed: bool
    final: bool
    tries_chunkings: bool = False
    """With the first assembly."""


@dataclass(frozen=True)
class PlanRequest:
    """The answer is `Findings` with a plan. The assembly is a menu's, and the folder a `ModelRequest`'s."""

    task: Task
    assembly: bytes
    folder: Path


@dataclass(frozen=True)
class ModelResult:
    findings: Findings
    measurement: Measurement | None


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
class BundleFailure:
    failure: Failure
    bundle: int | None


Announce = Callable[[Step], None]
RunAnswer = list[Measurement] | Checked | BundleFailure


class KernelRunner(Protocol):
    """What runs a device's bundles in the measuring child."""

    def __call__(self, request: RunRequest) -> RunAnswer: ...

    def padding(self, request: PaddingRequest) -> float | NotMeasured: ...


def measurement_of(timed: Timing, error: float, phases: Mapping[str, float]) -> Measurement:
    return Measurement(timed.seconds, timed.relative, timed.noise, error, timed.by_batch_size, dict(phases))
