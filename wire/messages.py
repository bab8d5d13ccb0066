"""The bodies that a board and the service exchange over HTTP. Both sides run the same release."""

from __future__ import annotations

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from ragtune.limits import MAX_KNOBS, MAX_UPLOAD_BYTES
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.target import Target
from ragtune.validation import FEW_FIELDS, AtMost, Counted
from tuner.graph.quality.fidelity import Fidelity
from tuner.graph.quality.search import Point
from tuner.space import KnobValue
from tuner.trial import Failure, Measurement, Phases

DeviceName = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Note = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f]*$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Binary = Annotated[
    bytes,
    BeforeValidator(lambda value: base64.b64decode(value, validate=True) if isinstance(value, str) else value),
    PlainSerializer(lambda value: base64.b64encode(value).decode(), when_used="json"),
]

LEASE_LOST = 409
"""The status of any call about a round that the board no longer holds. The board drops the round."""

LOAD_HEADER = "Ragtune-Load"
THROTTLING_HEADER = "Ragtune-Throttling"


class _Message(Counted):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Registration(_Message):
    name: DeviceName
    name_was_chosen: bool = True
    """If not, the service may change a name that is taken."""
    host: DeviceName
    target: Target
    cpus: Annotated[int, Field(ge=1, le=1 << 20)]
    memory_bytes: Annotated[int, Field(ge=1, le=1 << 60)]
    timing: Literal["measured", "emulated", "simulated"]
    hardware: Note = ""
    role: Literal["both", "measure", "build"] = "both"
    builds_for: Annotated[tuple[DeviceName, ...], AtMost(16)] = ()
    """The architectures for which it can build a CPU's kernels on behalf of another board."""
    version: str
    generator_version: int

    @model_validator(mode="after")
    def _class_is_well_named(self) -> Self:
        target = self.target
        if len(target.device_class) > 200:
            raise ValueError("the name of a device class has at most 200 characters")
        if self.timing != "measured" and self.timing not in target.device_class.split("-"):
            raise ValueError(f"the class of a board whose times are {self.timing} must have that word in its name")
        return self


class Welcome(_Message):
    device_id: int
    name: str
    device_class: str
    broker_url: str
    queue: str
    heartbeat_seconds: float


class Pulse(_Message):
    work: bool
    """A round waits for this board. A message reaches any one board of a class, and may have reached another."""


class TrialOrder(_Message):
    id: int
    schedule: dict[str, KnobValue]
    baseline: bool
    """Build it for the baseline of the target's architecture, and check it without timing it."""
    bundle: Digest | None
    rival: bool = False
    """In a final round, it may be served, but cannot be the job's result."""


class GainsOrder(_Message):
    """Measure the `Gains` of a final round's winners."""

    stored: dict[str, KnobValue] | None
    """The schedule that is served now. With it, the board finds the same winners as the service."""
    compare: bool
    """Time the peers too."""


class Assignment(_Message):
    """One stage of one round, with only the trials that still need that stage."""

    round_id: int
    attempt: int
    stage: Literal["build", "measure"]
    final: bool
    """Time all the trials together, on held-out batches."""
    workload: dict[str, Any]
    target: Target
    threads: int
    control: Digest | None
    """The default schedule's bundle, once it is built."""
    trials: list[TrialOrder]
    renew_seconds: float
    gains: GainsOrder | None = None
    menu: dict[str, Any] | None = None
    """The `ModelGraph` of a menu, whose kernels are to be built as one assembly."""
    tries_chunkings: bool = False


class LayerChoice(_Message):
    layer: Annotated[str, Field(max_length=300)]
    precision: Literal["float32", "bfloat16", "int8"]
    smoothing: Annotated[float, Field(ge=0, le=1)] | None = None
    """SmoothQuant's alpha."""


class PlanReport(_Message):
    """What the search chose for a model as a whole."""

    knobs: Annotated[dict[Note, KnobValue], AtMost(MAX_KNOBS)] = {}
    layers: Annotated[list[LayerChoice], Field(fail_fast=True), AtMost(MAX_KNOBS)] = []
    frontier: Annotated[list[Point], Field(fail_fast=True), AtMost(100)] = []


class Findings(_Message):
    """What a board learnt of a whole model."""

    reference: Note
    """What gave the original's outputs."""
    least_cosine: float
    by_call: Annotated[list[Annotated[float, Field(ge=0)]], Field(fail_fast=True), AtMost(100_000)] = []
    """The mean seconds of each of its calls."""
    quality: Fidelity | None = None
    chunking: Chunking | None = None
    """The fastest, if the round was to try them and that is not the default."""
    plan: PlanReport | None = None


Baseline = Literal["padded", "onnxruntime", "pytorch"]
Figure = Literal[Baseline, "peak_share"]
PEERS: tuple[Baseline, ...] = ("onnxruntime", "pytorch")


class Gains(_Message):
    """How a final round's winner compares with other ways to run its workload, and with the device's roofline."""

    baselines: Annotated[dict[Baseline, Annotated[float, Field(ge=1e-30, le=1e30)]], AtMost(8)] = {}
    """Seconds for a batch: the winner's, times the ratio that timing the two in turns gave."""
    peak_share: Annotated[float, Field(ge=0, le=1)] | None = None
    not_measured: Annotated[dict[Figure, Note], AtMost(8)] = {}
    """Why a figure that was asked for is missing."""


class TrialReport(_Message):
    """A build gives `bundle`, a timing `measurement`, and a passed check neither. Any of them may give `failure`.

    A finalist that its device finalises, as an FPGA does by synthesis, gives both: its `bundle` is the one timed.
    """

    trial_id: int
    bundle: _Binary | None = None
    measurement: Annotated[Measurement, FEW_FIELDS] | None = None
    failure: Annotated[Failure, FEW_FIELDS] | None = None
    phases: Phases = {}
    findings: Findings | None = None
    gains: Gains | None = None

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        times = (self.measurement.seconds, self.measurement.relative) if self.measurement else ()
        if not all(1e-30 < time < 1e30 for time in times):
            raise ValueError("a measured time must be positive and finite")
        if self.bundle and len(self.bundle) > MAX_UPLOAD_BYTES:
            raise ValueError(f"a library is larger than the limit of {MAX_UPLOAD_BYTES >> 20} MiB")
        return self


Reports = Annotated[list[TrialReport], Field(fail_fast=True), AtMost(256)]


class Refusal(_Message):
    """The task cannot run on this device, whatever the schedule."""

    reason: str
    bad_input: bool
