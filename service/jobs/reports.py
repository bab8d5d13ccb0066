"""Storing what a board found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple

from sqlalchemy.orm import Session

from db import blobs, costmodels, events, withdrawal
from db.clock import now
from db.models import Device, Round, Task, Trial
from ragtune.errors import InputError
from service.jobs import ending, leases
from service.policies import task_policy
from service.views import TrialView
from tuner.backends import get_backend
from tuner.portfolio import is_portfolio
from wire.messages import TrialReport

_DETAIL_CHARACTERS = 4000
_MOST_PHASES = 32


def record(session: Session, device: Device, round_: Round, reports: Sequence[TrialReport]) -> None:
    """A report that comes twice is stored once."""
    if strangers := {report.trial_id for report in reports} - {trial.id for trial in round_.trials}:
        raise InputError(f"trial {min(strangers)} is not in round {round_.id}")
    with session.no_autoflush:  # One write for all of them.
        for report in reports:
            for trial in leases.outstanding(round_):
                if trial.id == report.trial_id:
                    record_one(session, device, round_, trial, report)
    if round_.kind == "opening" and (failed := [trial for trial in round_.trials if trial.detail is not None]):
        what = "the baseline library" if failed[-1].role == "baseline" else "the default schedule"
        ending.fail_on(session, round_.task, failed[-1], what)


def add_phases(row: Task | Trial, phases: Mapping[str, float]) -> None:
    spent = {storable(name[:40]): seconds for name, seconds in phases.items() if 0 <= seconds < 1e9}
    summed = row.phases | {name: row.phases.get(name, 0.0) + seconds for name, seconds in spent.items()}
    row.phases = dict(list(summed.items())[:_MOST_PHASES])


def storable(text: str) -> str:
    """The end of a board's text, without what a database cannot take."""
    return text[-_DETAIL_CHARACTERS:].replace("\0", "").encode(errors="replace").decode()


def record_one(session: Session, device: Device, round_: Round, trial: Trial, report: TrialReport) -> None:
    task, outcome = round_.task, report.failure or report.measurement
    phases = outcome.phases if outcome else report.phases
    add_phases(trial, phases)
    trial.findings = report.findings.model_dump(mode="json") if report.findings else None
    # Finalists are timed together, and each reports the time of all.
    if round_.kind != "final" or round_.stage == "build" or trial.bundle_digest == task.control_digest:
        add_phases(task, phases)
    is_control = round_.kind == "opening" and trial.role not in ("baseline", "plan")
    if report.failure:
        trial.status, trial.detail = report.failure.status, storable(report.failure.detail)
    elif round_.stage == "build":
        if report.bundle is None:
            raise InputError(f"the build of trial {trial.id} has neither a bundle nor a failure")
        trial.bundle_digest, trial.builder_id = _put(session, device, report.bundle), device.id
        if is_control:
            task.control_digest = trial.bundle_digest
        return
    elif trial.role == "baseline":
        trial.status, task.baseline_trial_id = "ok", trial.id
    elif trial.role == "plan" and report.findings and report.findings.plan and report.findings.quality:
        trial.status = "ok"
    elif timed := report.measurement:
        trial.status, trial.seconds, trial.relative = "ok", timed.seconds, timed.relative
        trial.noise, trial.error = timed.noise, timed.error
        trial.gains = report.gains.model_dump() if report.gains else None
        if report.bundle and round_.kind == "final" and get_backend(device.backend).final_round_rebuilds:
            built, trial.bundle_digest = trial.bundle_digest, _put(session, device, report.bundle)
            if built == task.control_digest:
                task.control_digest = trial.bundle_digest
        trial.by_batch_size = {str(size): seconds for size, seconds in timed.by_batch_size.items()}
        if timed.rates and device.timing == "measured" and all(1 < rate < 1e30 for rate in astuple(timed.rates)):
            costmodels.note_rates(session, task.device_class, *astuple(timed.rates))
    else:
        raise InputError(f"the report on trial {trial.id} has neither a measurement nor a failure")
    trial.device, trial.device_id, trial.finished_at = device, device.id, now(session)
    if trial.role == "search":
        _count(session, task, trial)
    if trial.role in ("search", "assembly") or (is_control and task.job.unconstrained):
        _lead(session, task, trial)


def _put(session: Session, builder: Device, bundle: bytes) -> str:
    digest = blobs.put(session, bundle)
    withdrawal.note_build(session, digest, builder.id)
    return digest


def _count(session: Session, task: Task, trial: Trial) -> None:
    task.trials_done += 1
    task.job.trials_done += 1
    trial.number = task.job.trials_done
    events.add(session, task.job, "trial", TrialView.of(trial).model_dump(mode="json"))


def _lead(session: Session, task: Task, trial: Trial) -> None:
    if is_portfolio(trial.schedule) and task.best_trial and not is_portfolio(task.best_trial.schedule):
        return  # A cancelled job keeps its leader, and a portfolio is kept only for a win on held-out batches.
    if task.default_seconds is None and trial.control_seconds and task_policy(task).scales_results:
        task.default_seconds = trial.control_seconds
    leading = task.best_trial.relative if task.best_trial else None
    if trial.relative is not None and trial.relative < (leading or math.inf):
        task.best_trial = trial
        best = {"device_class": task.device_class, "schedule": trial.schedule, "speedup": trial.speedup}
        events.add(session, task.job, "best", best | {"kernel": task.kernel})
