"""The lines of an export, format version 4. A change here needs a new version, and the old ones must still be read.

Version 2 added whole models, version 3 a job's `compare` and a trial's `gains`, and version 4 a job's `labels`. An
export is written in the oldest version that can hold it. A model's weights are left out.

A record comes after those that it names. Trials' ids mean something only within their file. Times are seconds, and
moments are seconds since 1970.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictInt

from ragtune.runtime.target import Target
from ragtune.validation import AtMost, Counted
from service.views import Labels
from wire.messages import DeviceName, Digest, Findings, Gains, PlanReport

FORMAT = "ragtune-history"
VERSION = 4
_MOST = 50_000
"""Items in any list or map of a record."""

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=0, lt=2**62)]
Positive = Annotated[int, Field(ge=1, lt=2**62)]
Signed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Time = Annotated[float, Field(ge=1e-30, le=1e30)]
Moment = Annotated[float, Field(ge=0, le=1e11)]
Knobs = Annotated[dict[Text, StrictBool | StrictInt | Text], AtMost(_MOST)]
Amounts = Annotated[dict[Text, Amount], AtMost(_MOST)]
Ending = Literal["succeeded", "failed", "cancelled"]


class _Record(Counted):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class WorkloadRecord(_Record):
    type: Literal["workload"] = "workload"
    hash: Digest
    operator: dict[str, Any]
    shapes: dict[str, Any]


class DeviceRecord(_Record):
    type: Literal["device"] = "device"
    name: DeviceName
    target: Target
    cpus: Positive
    memory_bytes: Positive
    timing: Literal["measured", "emulated", "simulated"]
    version: Text
    last_seen_at: Moment


class BinaryRecord(_Record):
    type: Literal["binary"] = "binary"
    digest: Digest
    base64: str


class KernelRecord(_Record):
    """What only the task of a model's kernel has."""

    workload_hash: Digest
    kernel: Count
    calls: Count
    knobs: Knobs | None = None
    default_seconds: Time | None = None
    stored_trials: Count | None = None
    most_trials: Count | None = None


class TaskRecord(_Record):
    target: Target
    threads: Positive
    generator_version: Signed
    state: Ending
    trials_done: Count
    phases: Amounts
    control_digest: Digest | None = None
    baseline_trial_id: Count | None = None
    best_trial_id: Count | None = None
    plan: PlanReport | None = None
    part: KernelRecord | None = None


class JobRecord(_Record):
    """Its trials follow it at once."""

    type: Literal["job"] = "job"
    id: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,200}$")]
    workload_hash: Digest
    budget_trials: Annotated[int, Field(ge=0, le=100_000)] | None = None
    budget_seconds: Annotated[float, Field(gt=0, le=30 * 24 * 3600)] | None = None
    devices: Annotated[list[DeviceName], AtMost(_MOST)]
    threads: Positive
    strategy: Text
    seed: Signed
    fix: Knobs
    schedule: Knobs | None = None
    compare: bool = False
    priority: Signed
    submitted_by: Text | None = None
    labels: Labels = Field(default_factory=dict)
    state: Ending
    error: Text | None = None
    bad_input: bool
    note: Text | None = None
    trials_done: Count
    created_at: Moment
    started_at: Moment | None = None
    finished_at: Moment
    tasks: Annotated[list[TaskRecord], Field(fail_fast=True)]


class TrialRecord(_Record):
    type: Literal["trial"] = "trial"
    id: Count
    job_id: str
    task: Count
    """Its place among the job's tasks, from 0."""
    role: Literal["search", "control", "baseline", "plan", "assembly", "finalist", "rival"]
    number: Positive | None = None
    schedule: Knobs
    status: Literal["ok", "build_error", "wrong_result", "timeout", "crash"]
    detail: Text | None = None
    device: DeviceName | None = None
    seconds: Time | None = None
    relative: Time | None = None
    predicted: float | None = None
    noise: Amount | None = None
    error: Amount | None = None
    by_batch_size: Amounts | None = None
    findings: Findings | None = None
    gains: Gains | None = None
    phases: Amounts
    withdrawn: bool
    bundle_digest: Digest | None = None
    finished_at: Moment | None = None


class BestRecord(_Record):
    type: Literal["best"] = "best"
    trial_id: Count
    baseline_trial_id: Count
    reason: Literal["final", "partial", "promote", "pin", "unpin", "rollback", "import"]
    actor: Text | None = None
    note: Text | None = None
    pinned: bool
    created_at: Moment


class EndRecord(_Record):
    """A file without it, or with another count, has lost lines."""

    type: Literal["end"] = "end"
    records: Count
    """Those between the header and this one."""


Record = WorkloadRecord | DeviceRecord | BinaryRecord | JobRecord | TrialRecord | BestRecord | EndRecord
