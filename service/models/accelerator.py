"""A model whose linear layers run on an FPGA. They share one design, so the heaviest is tuned first, hardware and
all, and the others are then tuned on its hardware. The kernels that are left to the CPU are not searched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy.orm import Session

from db import devices, kernels
from db.models import Device, Task, Trial
from ragtune.errors import InputError
from ragtune.runtime.target import Target
from service.jobs.spaces import whole_space
from tuner.backends.fpga import hardware_knobs


def is_offloaded(task: Task) -> bool:
    return bool(task.target["backend"] == "fpga")


def boards_for(
    session: Session, named: Mapping[str, Sequence[Device]]
) -> tuple[dict[str, Sequence[Device]], Device] | None:
    """The FPGA's boards by name, and a board for the CPU's kernels. None until both have attached.

    The FPGA's worker runs those kernels in the check, so unless a CPU is named, one on the same machine comes first.
    Their default names tell, as in `lab` and `lab-fpga`.
    """
    fpgas = {name: boards for name, boards in named.items() if boards[0].backend == "fpga"}
    hosts = [board for name, boards in named.items() if name not in fpgas for board in boards]
    if len({boards[0].device_class for boards in fpgas.values()}) > 1 or len({one.device_class for one in hosts}) > 1:
        raise InputError("a model with an accelerator is tuned for one FPGA class and one CPU class at a time")
    online = devices.usable(session)
    fpgas = fpgas or {board.device_class: [board] for board in online[::-1] if board.backend == "fpga"}
    hosts = hosts or [board for board in online if (board.backend, board.timing) == ("cpu", "measured")]
    if not fpgas or not hosts:
        return None
    first = next(iter(fpgas.values()))[0]
    alike = {name: boards for name, boards in fpgas.items() if boards[0].device_class == first.device_class}
    return alike, max(hosts, key=lambda board: first.name.startswith(f"{board.name}-"))


def require_one_design(tasks: Sequence[Task]) -> None:
    held = [hardware_knobs(task.knobs or {}) for task in tasks if is_offloaded(task)]
    if any(knobs != held[0] for knobs in held):
        raise InputError("a model's layers share one design, so they must all have the same hardware knobs")


def leader_of(tasks: Sequence[Task]) -> Task | None:
    """The kernel that picks the hardware. None if there is no accelerator, or no search."""
    job = tasks[0].job
    offloaded = [task for task in tasks if is_offloaded(task) and job.budget_trials != 0 and job.schedule is None]
    return max(offloaded, key=lambda task: task.weight, default=None)


def pass_on_hardware(session: Session, leader: Task, followers: Sequence[Task]) -> None:
    """The leader has ended. Its result becomes its fastest finalist whose buffers are large enough for the others."""
    assert leader.best_trial
    timed = [one for one in kernels.checks_of(session, leader.best_trial.task) if one.relative and not one.withdrawn]
    finalists = sorted((one for one in timed if one.role == "finalist"), key=lambda one: one.relative or 1)
    suiting = (one for one in (leader.best_trial, *finalists) if all(_suits(one, task) for task in followers))
    leader.best_trial = next(suiting, leader.best_trial)
    for task in followers:
        task.knobs = _knobs_on(leader.best_trial, task)


def _knobs_on(design: Trial, task: Task) -> dict[str, Any]:
    return (task.knobs or {}) | hardware_knobs(design.schedule)


def _suits(design: Trial, task: Task) -> bool:
    try:
        whole_space(task.workload.operator, Target.model_validate(task.target), 1).fix(_knobs_on(design, task))
    except InputError:
        return False
    return design.bundle_digest is not None
