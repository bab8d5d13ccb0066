"""Stored rows as the API shows them. Times of kernels are seconds for one batch."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from db.models import ControlTiming, Device, Event, Job, Task, Token, Trial
from ragtune.labels import check_labels
from ragtune.limits import MAX_JOB_SECONDS, MAX_LABEL_KEY, MAX_LABEL_VALUE, MAX_LABELS, MAX_TRIALS
from ragtune.validation import Counted
from tuner.graph.quality.search import Point
from tuner.space import KnobValue
from wire.messages import LayerChoice


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(round(seconds, 3), UTC)


def copied(row: object, view: type[BaseModel], **derived: Any) -> dict[str, Any]:
    """The view's fields: those given, and the rest from the row's columns of the same names."""
    fields = {name: getattr(row, name) for name in view.model_fields if name not in derived}
    return {name: moment(value) if name.endswith("_at") else value for name, value in fields.items()} | derived


class TrialView(BaseModel):
    id: int
    number: int
    schedule: dict[str, KnobValue]
    status: str
    detail: str | None
    seconds: float | None
    relative: float | None
    predicted: float | None
    noise: float | None
    error: float | None
    by_batch_size: dict[str, float] | None
    phases: dict[str, float]
    device: str | None
    device_class: str | None
    timing: str | None
    finished_at: datetime | None
    withdrawn: bool
    kernel: int | None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        place = {"device_class": trial.device and trial.task.device_class, "kernel": trial.task.kernel}
        return cls(**copied(trial, cls, **board_of(trial), **place))


# A trial of any role, as something that could be served.
class TrialBrief(BaseModel):
    id: int
    job_id: str
    role: str
    number: int | None
    status: str
    detail: str | None
    schedule: dict[str, KnobValue]
    seconds: float | None
    relative: float | None
    noise: float | None
    device_class: str
    threads: int
    device: str | None
    timing: str | None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        place = {"device_class": trial.task.device_class, "threads": trial.task.threads}
        return cls(**copied(trial, cls, **board_of(trial), **place))


def board_of(trial: Trial) -> dict[str, Any]:
    return {"device": trial.device and trial.device.name, "timing": trial.device and trial.device.timing}


_Baselines = Annotated[
    dict[str, float],
    Field(description="Seconds for a batch: `padded`, and with `compare` also `onnxruntime` and `pytorch`."),
]
_PeakShare = Annotated[float | None, Field(description="The roofline's time on this device, over this schedule's.")]
_NotMeasured = Annotated[dict[str, str], Field(description="Why a baseline, or `peak_share`, is missing.")]


class GainsView(BaseModel):
    """Only the winner of a final round has these."""

    baselines: _Baselines = {}
    peak_share: _PeakShare = None
    not_measured: _NotMeasured = {}


def gains_of(trial: Trial) -> dict[str, Any]:
    return dict(GainsView(**trial.gains or {}))


class ResultView(GainsView):
    """The best so far of one task. Both times come from one session of timing in turns.

    A board's speed varies, so while the task runs they are scaled to its first timing of the default, and compare.
    `confirmed` is whether a final round has timed it on held-out batches, which mostly takes a little off a lead.
    """

    device_class: str
    threads: int
    schedule: dict[str, KnobValue]
    best_seconds: float
    default_seconds: float
    speedup: float
    error: float | None
    device: str | None
    timing: str | None
    trials_done: int
    confirmed: bool

    @classmethod
    def of(cls, task: Task) -> Self | None:
        best = task.best_trial
        if best is None or best.seconds is None or best.relative is None:
            return None
        times = {"error": best.error, "best_seconds": best.seconds, "default_seconds": best.control_seconds}
        if task.default_seconds and not task.ended:
            times |= {"best_seconds": task.default_seconds * best.relative, "default_seconds": task.default_seconds}
        derived = {"schedule": best.schedule, "speedup": best.speedup, "confirmed": task.state == "succeeded"}
        derived["trials_done"] = sum(one.trials_done for one in (task, *task.kernel_tasks))
        return cls(**copied(task, cls, **times, **derived, **board_of(best), **gains_of(best)))


class Budget(Counted):
    """For each device class. The search ends with whichever runs out first; with neither, after 64 trials.

    Without `trials`, it also ends when no gain is left. A model's kernels share one budget, which is 192 by default,
    or 48 with a quality.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    trials: Annotated[int, Field(strict=True, ge=0, le=MAX_TRIALS)] | None = None
    seconds: Annotated[float, Field(strict=True, gt=0, le=MAX_JOB_SECONDS)] | None = None


Labels = Annotated[
    dict[str, Annotated[str, Field(max_length=MAX_LABEL_VALUE)]],
    Field(max_length=MAX_LABELS, description=f"To find it by. A key has 1 to {MAX_LABEL_KEY} characters, and no =."),
    BeforeValidator(check_labels),
]


class QualityView(BaseModel):
    """On texts that the search never saw. `measured` is of the job's result, and null until it has one."""

    asked: float | None
    measured: float | None = None
    metric: Literal["cosine", "correlation"] | None = None
    top10_overlap: float | None = None
    held_out: int | None = None

    @classmethod
    def of(cls, job: Job) -> Self | None:
        """Of several device classes, the worst."""
        results = (task.best_trial.findings or {} for task in job.own_tasks if task.best_trial)
        found = [findings["quality"] for findings in results if findings.get("quality")]
        if (asked := job.workload.operator.get("quality")) is None and not found:
            return None
        return cls(asked=asked, **min(found, key=lambda each: each["measured"], default={}))


class JobView(BaseModel):
    id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    waiting_for: str | None
    error: str | None
    bad_input: bool
    note: str | None
    workload_hash: str
    operator: dict[str, Any]
    budget: Budget
    devices: list[str]
    threads: int
    strategy: str
    seed: int
    priority: int
    submitted_by: str | None
    labels: dict[str, str]
    fix: dict[str, KnobValue]
    schedule: dict[str, KnobValue] | None
    compare: bool
    trials_done: int
    results: list[ResultView]
    quality: QualityView | None
    layers: Annotated[list[LayerChoice], Field(description="With a quality, what the search chose for each layer.")]
    frontier: Annotated[list[Point], Field(description="With a quality, the plans that the search timed.")]
    phases: dict[str, float]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def of(cls, job: Job, waiting_for: str | None) -> Self:
        plan = next((task.plan for task in job.own_tasks if task.plan), {})
        derived = {
            "quality": QualityView.of(job),
            "layers": plan.get("layers", []),
            "frontier": plan.get("frontier", []),
            "waiting_for": waiting_for,
            "operator": job.workload.operator,
            "budget": Budget(trials=job.budget_trials, seconds=job.budget_seconds),
            "results": [result for task in job.own_tasks if (result := ResultView.of(task))],
            "phases": sum((Counter(task.phases) for task in job.tasks), Counter[str]()),
        }
        return cls(**copied(job, cls, **derived))


class StateChangeView(BaseModel):
    """`state`, `trials_done` and `error` are as they were at `created_at`."""

    job_id: str
    state: str
    workload_hash: str
    labels: dict[str, str]
    trials_done: int
    error: str | None
    created_at: datetime

    @classmethod
    def of(cls, change: Event, job: Job) -> Self:
        return cls(**copied(change, cls, **change.data, workload_hash=job.workload_hash, labels=job.labels))


class DeviceView(BaseModel):
    name: str
    backend: str
    state: Literal["online", "offline", "draining", "drained", "quarantined", "revoked"]
    hold: Literal["drained", "quarantined", "revoked"] | None
    """Why it gets no work. A hold lasts while its board is offline."""
    reason: str | None
    busy: bool
    load: float
    control_drift: float | None
    failures: int
    timing: Literal["measured", "emulated", "simulated"]
    role: Literal["both", "build", "measure"]
    builds_for: list[str]
    hardware: str
    throttling: str | None
    device_class: str
    target: dict[str, Any]
    cpus: int
    memory_bytes: int
    version: str
    last_seen_at: datetime

    @classmethod
    def of(cls, device: Device, busy: bool) -> Self:
        load = device.load if device.state == "online" else 0.0
        standing = {"state": state_of(device, busy), "hold": hold_of(device), "reason": device.hold_reason}
        return cls(**copied(device, cls, **standing, busy=busy, load=load))


def hold_of(device: Device) -> str | None:
    return "quarantined" if device.hold in ("failing", "drifting") else device.hold


def state_of(device: Device, busy: bool) -> str:
    if device.state == "offline" and device.hold != "revoked":
        return "offline"
    return "draining" if device.hold == "drained" and busy else hold_of(device) or device.state


class ControlTimingView(BaseModel):
    seconds: float
    drift: float | None
    created_at: datetime

    @classmethod
    def of(cls, timing: ControlTiming) -> Self:
        return cls(**copied(timing, cls))


class TokenView(BaseModel):
    id: int
    name: str
    role: str
    created_by: str
    created_at: datetime
    revoked_at: datetime | None

    @classmethod
    def of(cls, token: Token) -> Self:
        return cls(**copied(token, cls))


class BestView(GainsView):
    """`seconds` is null where the schedule was not timed on this workload: a `nearest` or `default` match."""

    workload_hash: str
    match: Literal["exact", "stale", "nearest", "predicted", "default"]
    schedule: dict[str, KnobValue]
    device_class: str
    threads: int
    seconds: float | None = None
    default_seconds: float | None = None
    device: str | None = None
    timing: str | None = None
    tuned_workload_hash: str | None = None
    job_id: str | None = None
    tuned_at: datetime | None = None
    trial_id: int | None = None
    change_id: int | None = None
    """Of this workload's own best: the `id` of the change that serves it, for `expected_change`."""
    pinned: bool = False
    predicted_speedup: float | None = None


class WorkloadView(BaseModel):
    hash: str
    operator_hash: str
    operator: dict[str, Any]
    shapes: dict[str, Any]
