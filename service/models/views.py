"""A model, and its time by kernel, as the API shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel
from sqlalchemy.orm import Session

from db import blobs, kernels
from db.models import Task, Upload
from ragtune.runtime.steps import KernelCall, LayerError, Steps
from ragtune.runtime.target import Target
from service.models import knobs
from service.models.plans import planned_graph
from service.models.variants import graph_of
from service.views import copied, moment
from tuner.space import KnobValue
from wire.assembly import ModelGraph, read_assembly


class ModelView(BaseModel):
    digest: str
    name: str
    bytes: int
    inputs: list[str]
    outputs: list[str]
    max_length: int | None
    kernels: int
    calls: int
    uploaded_by: str | None
    created_at: datetime | None

    @classmethod
    def of(cls, upload: Upload) -> Self:
        graph = ModelGraph.model_validate(upload.graphs["float32"])
        return cls(
            digest=upload.digest,
            name=upload.name,
            bytes=upload.size,
            inputs=[one.name for one in graph.steps.inputs],
            outputs=list(graph.steps.outputs),
            max_length=graph.steps.max_length,
            kernels=len(graph.kernels),
            calls=len(graph.steps.calls),
            uploaded_by=upload.uploaded_by,
            created_at=moment(upload.created_at),
        )


class CalibrationView(BaseModel):
    """A layer's `error` is what int8 changes in its product on the samples, as a share of that product's norm."""

    digest: str
    layers: tuple[LayerError, ...]


class TextsView(BaseModel):
    """`digest` is an operator's `texts`, and `shapes` has their lengths in tokens, for a workload."""

    digest: str
    count: int
    pairs: bool
    shapes: dict[str, Any]


class KernelView(BaseModel):
    """Times are for all of the kernel's calls in one batch, inside the whole model. They are null until it has run."""

    kernel: int
    label: str
    shape: str
    workload_hash: str
    calls: int
    state: str
    trials_done: int
    stored_trials: int | None
    schedule: dict[str, KnobValue] | None
    seconds: float | None
    default_seconds: float | None
    timing: str


class CheckView(BaseModel):
    """How the job's result compares with the original."""

    reference: str
    error: float | None
    least_cosine: float


class ProfileView(BaseModel):
    device_class: str
    check: CheckView | None
    calibration: tuple[LayerError, ...]
    kernels: list[KernelView]
    between_seconds: float | None
    """What a batch takes beyond its kernels: checking inputs, laying out chunks, and passing from call to call."""


def times_by_call(session: Session, whole: Task) -> tuple[list[float], list[float]]:
    """Of the task's result, and of the defaults that were timed in turns with it. Either may be empty."""
    best = whole.best_trial
    if best is None or not best.findings:
        return [], []
    beside = (one for one in kernels.checks_of(session, best.task) if one.bundle_digest == best.task.control_digest)
    timed = sorted((one for one in beside if one.findings), key=lambda one: abs(one.id - best.id))
    return best.findings["by_call"], (timed[0].findings or {})["by_call"] if timed else []


def steps_of(session: Session, whole: Task) -> Steps:
    """Stored assemblies come first, since a job that came in a history has those, and not its upload."""
    if whole.control_digest:
        return read_assembly(blobs.get(session, whole.control_digest)).graph.steps
    if whole.kernel_tasks:
        return planned_graph(session, whole.job, whole).steps
    return _steps_before_a_plan(session, whole)


def _steps_before_a_plan(session: Session, whole: Task) -> Steps:
    """Those of the menu's float32 plan. The menu is the one that a board has built, if any has."""
    built = next((trial.bundle_digest for trial in kernels.checks_of(session, whole) if trial.bundle_digest), None)
    graph = read_assembly(blobs.get(session, built)).graph if built else graph_of(session, whole.workload.operator)
    return graph.of_calls(graph.menu.calls_of(graph.menu.exact))[0].steps if graph.menu else graph.steps


def profile_of(session: Session, whole: Task) -> ProfileView:
    steps = steps_of(session, whole)
    best, (seconds, defaults) = whole.best_trial, times_by_call(session, whole)
    views = []
    for kernel, task in enumerate(whole.kernel_tasks):
        places = [at for at, call in enumerate(steps.calls) if call.kernel == kernel]
        derived = {
            "label": steps.calls[places[0]].label,
            "shape": shape_of(steps, steps.calls[places[0]].output),
            "timing": timing_of(steps.calls[places[0]], is_emulated(whole)),
            "schedule": best and knobs.of_kernel(best.schedule, kernel),
            "seconds": sum(seconds[at] for at in places) if seconds else None,
            "default_seconds": sum(defaults[at] for at in places) if defaults else None,
        }
        views.append(KernelView(**copied(task, KernelView, **derived)))
    check = CheckView(error=best.error, **best.findings) if best and best.findings else None
    between = max(best.seconds - sum(seconds), 0.0) if best and best.seconds and seconds else None
    return ProfileView(
        device_class=whole.device_class,
        check=check,
        calibration=steps.calibration,
        kernels=views,
        between_seconds=between,
    )


def is_emulated(whole: Task) -> bool:
    return Target.model_validate(whole.target).is_emulated


def timing_of(call: KernelCall, emulated: bool) -> str:
    return "simulated" if call.accelerator else "emulated" if emulated else "measured"


def shape_of(steps: Steps, name: str) -> str:
    value = steps.values[name]
    return f"[{', '.join(map(str, filter(None, (value.rows, *value.sizes))))}]"
