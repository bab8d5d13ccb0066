"""Stored rows as the tuner's values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from pydantic import TypeAdapter

from db import models
from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.space import Schedule, Space
from tuner.trial import Failure, FailureStatus, Measurement, Outcome, Trial

_OPERATOR: TypeAdapter[Operator] = TypeAdapter(Operator)


@dataclass(frozen=True)
class Spaces:
    allowed: Space
    """The schedules that may be the job's result."""
    default: Schedule
    """The back end's default, which is the control even where the job rules it out."""
    baseline: Schedule


def is_stale(task: models.Task) -> bool:
    """Whether it was opened under another release's code generator."""
    return task.generator_version != get_backend(task.target["backend"]).generator_version


def operator_of(fields: dict[str, Any]) -> Operator:
    return _OPERATOR.validate_python(fields)


def whole_space(operator: dict[str, Any], target: Target, threads: int) -> Space:
    return get_backend(target.backend).space(operator_of(operator), target, threads)


def space_of(task: models.Task) -> Space:
    """With no knob held."""
    return whole_space(task.workload.operator, Target.model_validate(task.target), task.threads)


def spaces_of(job: models.Job, target: Target, task: models.Task | None = None) -> Spaces:
    """For the task, or else the whole job. Raises InputError if `fix` or `schedule` does not suit the target."""
    asked = task or job
    operator = asked.workload.operator
    whole = whole_space(operator, target, job.threads)
    held = asked.fix if asked.schedule is None else whole.parse(asked.schedule)
    baseline = whole_space(operator, target.baseline(), job.threads).default
    return Spaces(whole.fix(held), whole.default, baseline)


def trial_of(row: models.Trial) -> Trial:
    outcome: Outcome | None = None
    if row.seconds is not None and row.relative is not None:
        outcome = Measurement(row.seconds, row.relative, row.noise or 0.0, row.error or 0.0)
    elif row.status not in ("pending", "ok"):
        outcome = Failure(cast(FailureStatus, row.status), row.detail or "")
    return Trial(Schedule(row.schedule), outcome)
