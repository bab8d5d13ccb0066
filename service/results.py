"""Answering "what is the best schedule?" and assembling the bundle that holds it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import IO, Any, Literal

from sqlalchemy.orm import Session

from db import bests, blobs, devices
from db.models import Best, Job, Trial, Workload
from ragtune.errors import InputError
from ragtune.runtime.target import Target
from service.errors import NotFound
from service.jobs.spaces import whole_space
from service.policies import job_policy
from service.views import BestView, board_of, gains_of, moment
from tuner.backends import get_backend

_IN_MEMORY = 16 << 20


def best_of(
    session: Session, workload: Workload, device: str | None, threads: int | None, predicted: bool = False
) -> BestView:
    """With `predicted`, the cost model's choice takes the place of a `nearest` or `default` match."""
    found = _found(session, workload, [device] if device else [], threads)
    policy = job_policy(workload.operator)
    if not found:
        policy.require_default()
    names = list(found) or ([class_of(session, device)] if device else list(devices.classes(session)))
    if len(names) > 1:
        raise InputError(f"several device classes could answer: name one as the device, from {', '.join(names)}")
    if not names:
        raise NotFound("no board has attached yet, so there is no schedule to give")
    best = found.get(names[0])
    if best and (not predicted or _is_own(workload, best, threads)):
        return _view(workload, best, threads)
    target = Target.model_validate(best.trial.task.target if best else devices.named(session, names[0])[0].target)
    place: dict[str, Any] = {"workload_hash": workload.hash, "device_class": names[0], "threads": threads or 1}
    if predicted and (guess := policy.predict(session, workload, target, threads or 1)):
        return BestView(match="predicted", schedule=dict(guess.schedule), predicted_speedup=guess.predicted, **place)
    if best:
        return _view(workload, best, threads)
    return BestView(
        match="default", schedule=dict(whole_space(workload.operator, target, threads or 1).default), **place
    )


def bundle_of_workload(session: Session, workload: Workload, names: Sequence[str], threads: int | None) -> IO[bytes]:
    found = _found(session, workload, names, threads)
    missing = [name for name in names if class_of(session, name) not in found]
    if missing or not found:
        where = f" on {missing[0]}" if missing else ""
        raise NotFound(f"nothing is built for this operator{where}: tune it, with 0 trials for the default schedule")
    return _bundle(session, workload, [(best.trial, best.baseline_trial) for best in found.values()])


def bundle_of_job(session: Session, job: Job) -> IO[bytes]:
    """The job's own result, which under `fix` or `schedule` may be slower than the workload's best."""
    pairs = [(task.best_trial, task.baseline_trial) for task in job.own_tasks]
    built = [(best, baseline) for best, baseline in pairs if best and baseline]
    if not built:
        raise NotFound(f"job {job.id} has timed no schedule, so it has no bundle")
    return _bundle(session, job.workload, built)


def class_of(session: Session, name: str) -> str:
    if device_class := devices.class_of(session, name):
        return device_class
    known = ", ".join(devices.classes(session)) or "none yet"
    raise NotFound(f"there is no board or device class {name!r}: the classes are {known}")


def _found(session: Session, workload: Workload, names: Sequence[str], threads: int | None) -> dict[str, Best]:
    """The best for each class asked for; if none is, each class that has this workload, or else one like it."""
    own = sorted(bests.of_workload(session, workload.hash), key=lambda best: (is_stale(best), best.threads))
    found = _first_of_each_class(best for best in own if threads in (None, best.threads))
    wanted = {class_of(session, name) for name in names} or set(found)
    if not wanted or wanted - set(found):
        found = _first_of_each_class(bests.nearest_of_each_class(session, workload, threads)) | found
    return {name: found[name] for name in sorted(found) if not wanted or name in wanted}


def _first_of_each_class(ordered: Iterable[Best]) -> dict[str, Best]:
    return {best.device_class: best for best in reversed(list(ordered))}


def is_stale(best: Best) -> bool:
    return best.generator_version != get_backend(best.trial.task.target["backend"]).generator_version


def _is_own(workload: Workload, best: Best, threads: int | None) -> bool:
    return best.workload_hash == workload.hash and threads in (None, best.threads)


def _view(workload: Workload, best: Best, threads: int | None) -> BestView:
    is_own = _is_own(workload, best, threads)
    match: Literal["exact", "stale", "nearest"] = "stale" if is_stale(best) else "exact" if is_own else "nearest"
    return BestView(
        workload_hash=workload.hash,
        match=match,
        schedule=best.trial.schedule,
        device_class=best.device_class,
        threads=best.threads,
        tuned_workload_hash=best.workload_hash,
        job_id=best.trial.job_id,
        trial_id=best.trial_id,
        change_id=best.id if is_own else None,
        pinned=best.pinned and is_own,
        tuned_at=moment(best.created_at),
        **board_of(best.trial),
        **(_times(best.trial) | gains_of(best.trial) if is_own else {}),
    )


def _times(trial: Trial) -> dict[str, Any]:
    return {"seconds": trial.seconds, "default_seconds": trial.control_seconds} if trial.control_seconds else {}


def _bundle(session: Session, workload: Workload, pairs: Sequence[tuple[Trial, Trial]]) -> IO[bytes]:
    """Each class's tuned library, and one baseline for each architecture: the very binaries that were checked."""
    baselines = {baseline.task.target["arch"]: baseline for _, baseline in pairs}
    chosen = [*(tuned for tuned, _ in pairs), *baselines.values()]
    parts = [(blobs.get(session, trial.bundle_digest), _provenance(trial)) for trial in chosen]
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))
        job_policy(workload.operator).write_bundle(session, workload, parts, file)
        on_failure.pop_all()
    return file


def _provenance(trial: Trial) -> dict[str, Any]:
    board = board_of(trial)
    source = {"board": board["device"], "timing": board["timing"], "workload_hash": trial.task.workload_hash}
    return source | _times(trial)
