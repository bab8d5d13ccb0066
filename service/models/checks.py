"""A model's own rounds, which check and time it whole. Planning them needs the job's lock.

opening     the baseline libraries and the defaults, so that a wrong model fails early and a cancelled job has a bundle;
            and the ways to cut a batch into chunks
search      now and then, the kernels' best so far
final       the kernels' results, in turns with the defaults and the stored best
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import Session

from db import bests, blobs, kernels
from db.clock import now
from db.models import Task, Trial
from service.jobs.spaces import space_of
from service.models import knobs, plans
from service.models.kept import stored_best
from service.models.tasks import is_offloaded
from service.policies.base import RoundPlan
from wire.assembly import Assembly, ModelGraph, read_assembly, write_assembly
from wire.messages import PlanReport

CHECK_SECONDS = 45.0
"""The least time between two checks of the best so far."""
_SEARCH_FOR_A_CHECK = 10
"""Checks take at most one part in this many of a job's time."""

_Choice = tuple[dict[str, Any], str | None]
"""A kernel's schedule and its binary."""


def next_checks(session: Session, whole: Task, tasks: Sequence[Task], keeps_up: bool) -> list[RoundPlan]:
    """With `keeps_up`, the kernels' leaders are checked together while their searches run."""
    is_over = all(task.ended for task in tasks)
    if whole.state == "opening":
        return [RoundPlan("opening", _opening(session, whole, tasks, keeps_up and not is_over))]
    earlier = kernels.checks_of(session, whole)
    for trial in earlier:
        if whole.plan is None and (chunking := (trial.findings or {}).get("chunking")):
            plans.adopt(session, whole.job, whole, PlanReport(knobs=chunking))
    if is_over:
        return [RoundPlan("final", _finalists(session, whole, tasks))]
    pause = max(CHECK_SECONDS, _SEARCH_FOR_A_CHECK * sum(earlier[-1].phases.values()))
    if not keeps_up or now(session) < (earlier[-1].finished_at or 0) + pause:
        return []
    leaders = _leaders(session, tasks)
    if any(trial.schedule == _schedule(whole, leaders, chunked=True) for trial in earlier):
        return []
    graph = plans.planned_graph(session, whole.job, whole)
    return [RoundPlan("search", [_trial(session, whole, graph, "assembly", leaders)])]


def _opening(session: Session, whole: Task, tasks: Sequence[Task], with_leaders: bool) -> list[Trial]:
    graph, defaults = plans.planned_graph(session, whole.job, whole), _defaults(tasks)
    baselines = [
        default if is_offloaded(task) else (base.schedule, base.bundle_digest)
        for task, default in zip(tasks, defaults, strict=True)
        if (base := task.baseline_trial)
    ]
    baseline = _trial(session, whole, graph, "baseline", baselines, chunked=False)
    control = _trial(session, whole, graph, "control", defaults, chunked=False)
    whole.control_digest = control.bundle_digest
    # Stored kernels may round otherwise than the defaults, and a miss of the quality here would fail the job.
    may_lead = with_leaders and not whole.workload.operator.get("quality")
    if may_lead and (leaders := _leaders(session, tasks)) != defaults:
        return [baseline, control, _trial(session, whole, graph, "assembly", leaders)]
    return [baseline, control]


def _defaults(tasks: Sequence[Task]) -> list[_Choice]:
    return [(dict(space_of(task).default), task.control_digest) for task in tasks]


def _leaders(session: Session, tasks: Sequence[Task]) -> list[_Choice]:
    chosen = []
    for task, default in zip(tasks, _defaults(tasks), strict=True):
        leader, stored = task.best_trial, None if is_offloaded(task) else stored_best(session, task)
        if stored and (leader is None or stored.pinned or (not task.ended and _is_faster(stored.trial, leader))):
            leader = stored.trial
        chosen.append((leader.schedule, leader.bundle_digest) if leader else default)
    return chosen


def _is_faster(one: Trial, other: Trial) -> bool:
    return (one.relative or 1) < (other.relative or 1)


def _finalists(session: Session, whole: Task, tasks: Sequence[Task]) -> list[Trial]:
    """Of two with one schedule, the default's binaries stand for it, and else the stored best's."""
    job, defaults = whole.job, _defaults(tasks)
    graph = plans.planned_graph(session, job, whole)
    trials = [_trial(session, whole, graph, "rival", defaults, chunked=False)]
    whole.control_digest = trials[0].bundle_digest  # Synthesis may have added to a default since the opening.
    stored = bests.incumbent(session, whole)
    if stored and _has_graph(session, stored.trial, graph):
        trials.append(Trial(role="rival", schedule=stored.trial.schedule, bundle_digest=stored.trial.bundle_digest))
    chosen = _leaders(session, tasks)
    if job.budget_trials == 0:
        chosen = [one if task.knobs else default for task, one, default in zip(tasks, chosen, defaults, strict=True)]
    trials.append(_trial(session, whole, graph, "finalist", chosen))
    for trial in trials:
        if job.unconstrained or trial.schedule == trials[-1].schedule:
            trial.role = "finalist"
    return [one for at, one in enumerate(trials) if all(one.schedule != other.schedule for other in trials[:at])]


def _has_graph(session: Session, trial: Trial, graph: ModelGraph) -> bool:
    """A best that came in a history may be from a release that compiled the model differently."""
    if not blobs.has(session, trial.bundle_digest):
        return False
    own = read_assembly(blobs.get(session, trial.bundle_digest)).graph
    return (own.steps, own.parameters) == (graph.steps, graph.parameters)


def _schedule(whole: Task, chosen: Sequence[_Choice], chunked: bool) -> dict[str, Any]:
    return plans.knobs_of(whole, chunked) | knobs.joined([schedule for schedule, _ in chosen])


def _trial(
    session: Session, whole: Task, graph: ModelGraph, role: str, chosen: Sequence[_Choice], chunked: bool = True
) -> Trial:
    schedule = _schedule(whole, chosen, chunked)
    graph = graph.model_copy(update={"chunking": plans.chunking_of(schedule)})
    assembly = write_assembly(Assembly(graph, [blobs.get(session, digest) for _, digest in chosen]))
    return Trial(role=role, schedule=schedule, bundle_digest=blobs.put(session, assembly))
