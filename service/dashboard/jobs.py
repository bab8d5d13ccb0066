"""What the pages of jobs show."""

from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query
from numpy.typing import NDArray
from sqlalchemy.orm import Session

from db import analysis, finding
from db.models import Job, Task, Trial
from service.api.paging import Page, Window
from service.api.parameters import Key, TheService
from service.dashboard.importance import importance
from service.dashboard.parameters import Limit, Offset, Words
from service.dashboard.schedules import default_and_help
from service.dashboard.usage import call_of
from service.errors import NotFound
from service.jobs.spaces import is_stale
from service.jobs.waiting import waiting_for
from service.lookup import find_job
from service.policies import task_policy
from service.views import JobView, TrialBrief, TrialView
from tuner.costmodel.grading import rank_correlation

router = APIRouter(prefix="/jobs")

_POINTS = 2000
"""Trials that a chart draws and knobs are judged by. The best so far is worked out from all."""
_LOGS = 5
_Kernel = Annotated[int | None, Query(ge=0, le=10**9)]


class JobRow(JobView):
    model_name: str | None


@router.get("")
def find_jobs(service: TheService, window: Window, q: Words = "", state: Words = "") -> Page[JobRow]:
    with service.read() as session:
        found = finding.jobs(session, q, state, window.cursor, window.rows)
        names = finding.model_names(session, [job.workload for job in found])

        def row(job: Job) -> JobRow:
            return JobRow(**dict(JobView.of(job, waiting_for(session, job))), model_name=names.get(job.workload_hash))

        return window.page(found, lambda job: job.number, row)


@router.get("/{id}")
def analyse_job(
    service: TheService, id: Key, device: Words = "", kernel: _Kernel = None, calls: Words = ""
) -> dict[str, Any]:
    """One task of the job: that of the device class named, or else the first. Of a model, that of one kernel."""
    with service.read() as session:
        job = find_job(session, id)
        task = _task_on(job, device) if job.tasks else None
        model = task_policy(task).overview(session, task, fold=calls != "all") if task else None
        classes = [one.device_class for one in job.own_tasks]
        place = {"device_classes": classes, "device_class": task and task.whole.device_class}
        if model and model["kernels"]:
            heaviest = max(model["kernels"], key=lambda one: one["seconds"] or 0)["kernel"]
            task = _task_on(job, device, heaviest if kernel is None else kernel)
        elif model:  # Its kernels follow from the precisions, which are still being chosen.
            task = None
        return place | {"task": task and _analyse(session, task), "model": model}


@router.get("/{id}/trials")
def rank_trials(
    service: TheService,
    id: Key,
    device: Words = "",
    kernel: _Kernel = None,
    order: Annotated[analysis.Order, Query()] = "fastest",
    offset: Offset = 0,
    limit: Limit = 25,
) -> dict[str, Any]:
    with service.read() as session:
        task = _task_on(find_job(session, id), device, kernel)
        total, trials = analysis.ranked(session, task, order, offset, limit)
        return {"total": total, "items": [TrialView.of(trial) for trial in trials]}


def _task_on(job: Job, device_class: str, kernel: int | None = None) -> Task:
    for task in job.tasks:
        if task.kernel == kernel and device_class in ("", task.device_class, task.whole.device_class):
            return task
    what = "" if kernel is None else f" a kernel {kernel}"
    raise NotFound(f"job {job.id} has not run{what} on {device_class or 'any device'}")


def _analyse(session: Session, task: Task) -> dict[str, Any]:
    table = np.array(analysis.timed(session, task), np.float64).reshape(-1, 6)
    ids, numbers, finished, relative, predicted, boards = table[np.argsort(table[:, 1])].T
    elapsed = np.nan_to_num(finished - (task.job.started_at or task.job.created_at)).clip(0)
    leaders = np.flatnonzero(np.diff(np.minimum.accumulate(relative), prepend=np.inf) < 0)
    sample = np.sort(np.random.default_rng(0).permutation(len(ids))[:_POINTS])

    def points(places: NDArray[np.intp]) -> list[dict[str, Any]]:
        columns = (column[places].tolist() for column in (numbers.astype(int), elapsed, relative, predicted))
        return [
            {"number": number, "elapsed": seconds, "relative": time, "predicted": guess if np.isfinite(guess) else None}
            for number, seconds, time, guess in zip(*columns, strict=True)
        ]

    default, helps = default_and_help(session, task)
    knobs = importance(analysis.schedules(session, ids[sample].astype(int).tolist()))
    unreal = set(analysis.timings(session, np.unique(boards[np.isfinite(boards)]).astype(int).tolist())) - {"measured"}
    return {
        "device_class": task.device_class,
        "workload_hash": task.workload_hash,
        "kernel": task.kernel,
        "state": task.state,
        "stale": is_stale(task),
        "best_trial_id": task.best_trial_id,
        "rewrites": task_policy(task).rewrites(task, task.best_trial.schedule) if task.best_trial else [],
        "call": task.whole.best_trial and call_of(session, task.whole.best_trial),
        "default_schedule": default,
        "default_seconds": _default_seconds(session, task, ids[leaders].astype(int).tolist()),
        "timing": " and ".join(sorted(unreal)) or "measured",
        "phases": task.phases,
        "timed": len(ids),
        "points": points(np.union1d(sample, leaders)),
        "leaders": points(leaders),
        "lost_final": _lost_final(session, task, int(ids[leaders[-1]])) if len(leaders) else None,
        "end": {"number": int(numbers.max(initial=0)), "elapsed": float(elapsed.max(initial=0))},
        "correlation": _rank_correlation(predicted, -relative),
        "knobs": [knob | {"help": helps.get(knob["name"])} for knob in knobs],
        "failures": [
            {"status": status, "count": count, "latest": [TrialBrief.of(trial) for trial in latest]}
            for status, count, latest in analysis.failures(session, task, _LOGS)
        ],
    }


def _lost_final(session: Session, task: Task, leader_id: int) -> dict[str, Any] | None:
    """The search's leader, if the final round chose another schedule, and how both did there if that is on record."""
    leader, winner = session.get_one(Trial, leader_id), task.best_trial
    finalists = analysis.final_round(session, task)
    if task.state != "succeeded" or not finalists or winner is None or winner.schedule == leader.schedule:
        return None
    again = next((TrialBrief.of(one) for one in finalists if one.schedule == leader.schedule), None)
    return {"leader": TrialBrief.of(leader), "final": again, "winner": TrialBrief.of(winner)}


def _default_seconds(session: Session, task: Task, leader_ids: list[int]) -> float | None:
    """As timed beside the job's result, so that the chart agrees with the figures above it."""
    if task_policy(task).scales_results and task.default_seconds and not task.ended:
        return task.default_seconds
    trials = [task.best_trial] if task.best_trial else analysis.with_ids(session, leader_ids[-1:])
    return next((trial.control_seconds for trial in trials), None)


def _rank_correlation(one: NDArray[np.float64], other: NDArray[np.float64]) -> float | None:
    """Spearman's, over the pairs that are whole. None for too few, or if either side never varies."""
    whole = np.isfinite(one)
    return rank_correlation(one[whole], other[whole]) if whole.sum() >= 3 else None
