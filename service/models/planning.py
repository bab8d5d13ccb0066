"""The start of a job with a quality. A board searches the model's menu, and the plan's kernels then get their tasks.

It needs the job's lock.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from sqlalchemy.orm import Session

from db import bests, kernels, rounds
from db.models import Task, Trial
from ragtune.errors import InputError
from ragtune.runtime.target import Target
from service.context import request_step
from service.jobs import ending
from service.models import plans, tasks
from service.models.variants import graph_of
from service.policies.base import RoundPlan
from wire.messages import Findings, PlanReport


def next_rounds(session: Session, whole: Task) -> list[RoundPlan]:
    if rounds.open_of(session, whole):
        return []
    if searches := [trial for trial in kernels.checks_of(session, whole) if trial.findings and not trial.withdrawn]:
        _conclude(session, whole, Findings.model_validate(searches[-1].findings))
        return []
    if (stored := bests.incumbent(session, whole)) and (plan := stored.trial.task.plan) and plan["frontier"]:
        with suppress(InputError):  # It may be from a release with another menu.
            _begin(session, whole, PlanReport.model_validate(plan))
            return []
    whole.plan = None
    return [RoundPlan("opening", [Trial(role="plan", schedule={})])]


def menu_for(session: Session, whole: Task) -> dict[str, Any]:
    graph = graph_of(session, whole.workload.operator).for_device(Target.model_validate(whole.target))
    return graph.model_dump(mode="json")


def _conclude(session: Session, whole: Task, found: Findings) -> None:
    assert found.plan and found.quality
    if found.quality.measured < (asked := whole.workload.operator["quality"]):
        reason = (
            f"a quality of {asked} cannot be reached: float32's own rounding leaves a {found.quality.metric} of "
            f"{found.quality.measured:.15f} on these texts. Ask for less, or leave the quality out for plain float32"
        )
        ending.fail(session, whole, reason, bad_input=True)
    else:
        _begin(session, whole, found.plan)


def _begin(session: Session, whole: Task, plan: PlanReport) -> None:
    job = whole.job
    plans.adopt(session, job, whole, plan.model_copy(update={"knobs": plan.knobs | tasks.held_knobs(session, job)}))
    if all(layer.precision == "float32" for layer in plan.layers):
        note = (
            f"no arithmetic on {whole.device_class} is both faster than float32 and within a quality of "
            f"{whole.workload.operator['quality']}, so every layer stays in float32: a lower quality may be faster"
        )
        job.note = "; ".join(filter(None, (job.note, note)))
    job.tasks.extend(tasks.kernel_tasks(session, job, whole))
    whole.state, whole.deadline = "opening", None  # The budget is the kernels'.
    session.flush()
    request_step(session, whole)
