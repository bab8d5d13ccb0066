"""The policies of a model that has some layers on an accelerator.

Those share one design, so the heaviest is tuned first, hardware and all, and the others are then tuned on its
hardware. The kernels that are left to the host are not searched.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy.orm import Session

from db import devices, kernels
from db.models import Device, Job, Task, Trial
from ragtune.errors import InputError
from service.jobs import placement
from service.jobs.spaces import space_of
from service.models import sharing
from service.models.job import ModelJob
from service.models.step import ModelTask
from service.models.tasks import can_host, is_offloaded, require_host, with_kernels
from tuner.backends import get_backend
from tuner.backends.base import Accelerator


class AcceleratorJob(ModelJob):
    default_trials = 48

    def opening_tasks(self, session: Session, job: Job) -> list[Task]:
        if not (found := _boards_for(session, job)):
            return []
        named, host = found
        wholes = placement.tasks_on(job, named)
        require_host(host)
        tasks = with_kernels(session, job, wholes, host)
        held = [_hardware(task, task.knobs or {}) for task in tasks[len(wholes) :] if is_offloaded(task)]
        if any(knobs != held[0] for knobs in held):
            raise InputError("a model's layers share one design, so they must all have the same hardware knobs")
        return tasks

    def awaited_boards(self, job: Job) -> str:
        noun = _accelerator(job.workload.operator["accelerator"]).noun
        return f"{noun} board, and a CPU board for the rest of the model, to attach"


class AcceleratorTask(ModelTask):
    checks_leaders = False  # Until they have ended, the kernels do not lead with one design.

    def share_out(self, session: Session, whole: Task) -> None:
        """The heaviest kernel picks the hardware, and the others wait for it."""
        job, searched = whole.job, sharing.searched_kernels(whole)
        if job.budget_trials == 0 or job.schedule is not None:
            sharing.share_out(session, whole)
            return
        leader = max(searched, key=lambda task: task.weight)
        followers = [task for task in searched if task is not leader and task.most_trials is None]
        if leader.ended and followers:
            _pass_on_hardware(session, leader, followers)
        sharing.share_out(session, whole, waiting=() if leader.ended else followers)
        if whole.deadline and job.budget_seconds:
            left_to_others = 1 - leader.weight / sum(task.weight for task in searched)
            leader.deadline = whole.deadline - job.budget_seconds * left_to_others


def _accelerator(backend: str) -> Accelerator:
    accelerator = get_backend(backend).accelerator
    assert accelerator
    return accelerator


def _hardware(task: Task, schedule: Mapping[str, Any]) -> dict[str, Any]:
    return _accelerator(task.target["backend"]).hardware_knobs(schedule)


def _boards_for(session: Session, job: Job) -> tuple[placement.NamedBoards, Device] | None:
    """The accelerator's boards by name, and a host. None until both have attached.

    The accelerator's worker runs the host's kernels in the check, so unless a host is named, one on the same machine
    comes first. Their default names tell, as in `lab` and `lab-fpga`.
    """
    backend = job.workload.operator["accelerator"]
    named = {name: devices.named(session, name) for name in job.devices}
    if not all(named.values()):
        return None
    own = {name: boards for name, boards in named.items() if boards[0].backend == backend}
    hosts = [board for name, boards in named.items() if name not in own for board in boards]
    if len({boards[0].device_class for boards in own.values()}) > 1 or len({one.device_class for one in hosts}) > 1:
        kind = get_backend(backend).device_kind
        raise InputError(f"a model with an accelerator is tuned for one {kind} class and one CPU class at a time")
    online = devices.usable(session)
    own = own or {board.device_class: [board] for board in online[::-1] if board.backend == backend}
    hosts = hosts or [board for board in online if can_host(board)]
    if not own or not hosts:
        return None
    first = next(iter(own.values()))[0]
    alike = {name: boards for name, boards in own.items() if boards[0].device_class == first.device_class}
    return alike, max(hosts, key=lambda board: first.name.startswith(f"{board.name}-"))


def _pass_on_hardware(session: Session, leader: Task, followers: Sequence[Task]) -> None:
    """The leader has ended. Its result becomes its fastest finalist whose buffers are large enough for the others."""
    assert leader.best_trial
    timed = [one for one in kernels.checks_of(session, leader.best_trial.task) if one.relative and not one.withdrawn]
    finalists = sorted((one for one in timed if one.role == "finalist"), key=lambda one: one.relative or 1)
    suiting = (one for one in (leader.best_trial, *finalists) if all(_suits(one, task) for task in followers))
    leader.best_trial = next(suiting, leader.best_trial)
    for task in followers:
        task.knobs = _knobs_on(leader.best_trial, task)


def _knobs_on(design: Trial, task: Task) -> dict[str, Any]:
    return (task.knobs or {}) | _hardware(task, design.schedule)


def _suits(design: Trial, task: Task) -> bool:
    try:
        space_of(task).fix(_knobs_on(design, task))
    except InputError:
        return False
    return design.bundle_digest is not None
