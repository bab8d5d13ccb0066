"""Giving a model's job its tasks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy.orm import Session

from db import workloads
from db.models import Device, Job, Task
from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.target import Target
from service.models import knobs, plans
from service.models.lengths import chunked, fitted
from service.models.variants import graph_of
from tuner.backends import get_backend
from wire.messages import PlanReport

_EMULATED_TOKENS = 32
"""An emulator only checks kernels, and is slow."""


def is_offloaded(task: Task) -> bool:
    return get_backend(task.target["backend"]).accelerator is not None


def can_host(board: Device) -> bool:
    return _objection_to(board) is None


def require_host(board: Device) -> None:
    if objection := _objection_to(board):
        raise InputError(objection)


def require_measuring_host(board: Device) -> None:
    require_host(board)
    if board.timing != "measured":
        raise InputError(f"a quality is searched by real times, and {board.name} is {board.timing}: name a precision")


def _objection_to(board: Device) -> str | None:
    backend = get_backend(board.backend)
    if not backend.hosts_models and (accelerator := backend.accelerator):
        return (
            f"{board.name} is {accelerator.noun}, which takes a model whose precision is {accelerator.precision} "
            f"and whose accelerator is {board.backend}"
        )
    return None


def with_kernels(session: Session, job: Job, wholes: list[Task], host: Device | None = None) -> list[Task]:
    """The model's own tasks, and then their kernels'. `host` takes the kernels that an accelerator does not."""
    held = held_knobs(session, job)
    if held or job.schedule is not None:
        for whole in wholes:
            plans.adopt(session, job, whole, PlanReport(knobs=held))
    kernels = [kernel for whole in wholes for kernel in kernel_tasks(session, job, whole, host)]
    if wholes and job.schedule is not None:
        job.budget_trials = len(kernels) // len(wholes)
    return [*wholes, *kernels]


def held_knobs(session: Session, job: Job) -> dict[str, Any]:
    """Those of the job's `fix` or `schedule` that belong to no one kernel."""
    if not (given := job.fix or job.schedule):
        return {}
    names = plans.knob_names(graph_of(session, job.workload.operator))
    if job.fix and (planned := names.intersection(given) - Chunking.model_fields.keys()):
        raise InputError(f"{min(planned)} cannot be held while the others are searched: give a whole schedule")
    held = {name: value for name, value in given.items() if name in names}
    plans.chunking_of(held)
    return held


def kernel_tasks(session: Session, job: Job, whole: Task, host: Device | None = None) -> list[Task]:
    """They wait for the step of `whole`."""
    graph, held = plans.planned_graph(session, job, whole), held_knobs(session, job)
    shapes, _ = fitted(workloads.parsed(job.workload), graph.steps.max_length)
    chunking = plans.chunking_of(plans.knobs_of(whole)) or Chunking()
    own = Target.model_validate((host or whole).target)
    tokens = _EMULATED_TOKENS if own.is_emulated else get_backend(own.backend).model_tokens or chunking.chunk_tokens
    chunks = chunked(Workload(operator=job.workload.operator, shapes=shapes), job.threads, tokens)
    calls, offloaded = graph.timed_calls(), graph.steps.offloaded
    tasks, spaces = [], []
    for at, kernel in enumerate(graph.kernels):
        board = whole if host is None or at in offloaded else host
        target = Target.model_validate(board.target)
        with _in_kernel(at):
            spaces.append(get_backend(target.backend).space(kernel, target, job.threads))
        workload = Workload(operator=kernel, shapes=shapes if at in offloaded else chunks)
        tasks.append(
            Task(
                workload_hash=workloads.put(session, workload).hash,
                device_class=board.device_class,
                device_id=whole.device_id if board is whole else None,
                target=board.target,
                threads=job.threads,
                generator_version=get_backend(target.backend).generator_version,
                kernel=at,
                calls=calls[at],
                allotted=0,
            )
        )
    # A knob without a number is the accelerator's, if there is one, as only its kernels are searched.
    names = [{knob.name for knob in space.knobs if not host or at in offloaded} for at, space in enumerate(spaces)]
    parts = knobs.split(
        {name: value for name, value in (job.fix or job.schedule or {}).items() if name not in held}, names
    )
    for at, (task, space, part) in enumerate(zip(tasks, spaces, parts, strict=True)):
        with _in_kernel(at):
            fixed = part if job.schedule is None else dict(space.parse(part))
            space.fix(fixed)
        task.knobs = fixed if fixed or job.fix else None
    return tasks


@contextmanager
def _in_kernel(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in kernel {number}, {error}") from None
