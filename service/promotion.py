"""People's changes to what is served: promote, pin, unpin and roll back. Each adds a row that says who did it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator
from sqlalchemy.orm import Session

from db import bests
from db.models import Best, Trial, Workload
from ragtune.errors import InputError
from ragtune.limits import MAX_THREADS
from ragtune.validation import Counted
from service import results
from service.errors import Conflict, NotFound
from service.lookup import find_job
from service.views import board_of, copied
from tuner.space import KnobValue
from wire.messages import DeviceName


class Change(Counted):
    """`device` and `threads` are needed only where they leave a choice."""

    model_config = ConfigDict(extra="forbid")

    device: DeviceName | None = None
    threads: Annotated[int, Field(strict=True, ge=1, le=MAX_THREADS)] | None = None
    note: Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f]*$")] | None = None
    expected_change: Annotated[
        Annotated[int, Field(strict=True, ge=0, lt=2**63)] | None,
        Field(description="The `id` of the change that is served there, or 0 for none. If another is, it is a 409."),
    ] = None


class Rollback(Change):
    pin: Annotated[StrictBool, Field(description="Pin the earlier schedule, so that no job undoes this.")] = False


class Choice(Change):
    trial: Annotated[int, Field(strict=True, ge=1, lt=2**63, description="A trial's `id`.")] | None = None
    job: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,200}$", description="A job, for its result.")] | None = None

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if self.trial and self.job:
            raise ValueError("give trial or job, not both")
        return self


class ChangeView(BaseModel):
    """A schedule that was served from `created_at`. `actor` is null where a job's result put it there."""

    id: int
    reason: str
    actor: str | None
    note: str | None
    pinned: bool
    withdrawn: bool
    device_class: str
    threads: int
    schedule: dict[str, KnobValue]
    seconds: float | None
    speedup: float | None
    device: str | None
    timing: str | None
    job_id: str
    trial_id: int
    created_at: datetime

    @classmethod
    def of(cls, best: Best) -> Self:
        trial = best.trial
        of_trial = {name: getattr(trial, name) for name in ("schedule", "seconds", "speedup", "job_id")}
        return cls(**copied(best, cls, **of_trial, **board_of(trial)))


def promote(session: Session, workload: Workload, choice: Choice, actor: str, pinned: bool = False) -> Best:
    bests.lock(session, workload.hash)
    trial = _chosen_trial(session, workload, choice)
    served = bests.at(session, trial.task)
    _refuse_if_changed(served, choice)
    if served and served.trial_id == trial.id and (served.pinned or not pinned):
        return served
    if served and not pinned:
        _refuse_if_pinned(served)
    if reason := objection_to(trial):
        raise Conflict(f"trial {trial.id} cannot be served: {reason}")
    signed = {"actor": actor, "note": choice.note, "pinned": pinned}
    return bests.append(session, trial, trial.task.baseline_trial_id, "pin" if pinned else "promote", **signed)


def pin(session: Session, workload: Workload, choice: Choice, actor: str) -> Best:
    if choice.trial or choice.job:
        return promote(session, workload, choice, actor, pinned=True)
    served = _served(session, workload, choice)
    return served if served.pinned else _serve_again(session, served, "pin", choice, actor, pinned=True)


def unpin(session: Session, workload: Workload, change: Change, actor: str) -> Best:
    served = _served(session, workload, change)
    return _serve_again(session, served, "unpin", change, actor, pinned=False) if served.pinned else served


def roll_back(session: Session, workload: Workload, change: Rollback, actor: str) -> Best:
    served = _served(session, workload, change)
    _refuse_if_pinned(served)
    if earlier := predecessor(session, served):
        return _serve_again(session, earlier, "rollback", change, actor, change.pin)
    raise Conflict(f"no other schedule was served before this one on {served.device_class}: promote a trial instead")


def predecessor(session: Session, served: Best) -> Best | None:
    """Where a rollback leads. As with undo, a second one goes further back, and does not return to the first."""
    stack: list[Best] = []
    for row in bests.lineage(session, served):
        if row.withdrawn:
            continue
        alike = [at for at, held in enumerate(stack) if _kernel_of(held) == _kernel_of(row)]
        if alike and (row.reason == "rollback" or alike[-1] == len(stack) - 1):
            del stack[alike[-1] :]
        stack.append(row)
    return stack[-2] if len(stack) > 1 else None


def objection_to(trial: Trial) -> str | None:
    baseline = trial.task.baseline_trial
    if trial.seconds is None:
        return "it was never timed" if trial.status in ("ok", "pending") else f"it failed with {trial.status}"
    if trial.withdrawn or (baseline and baseline.withdrawn):
        return "it came from a board whose results were withdrawn"
    if trial.bundle_digest is None:
        return "its binary was pruned or not exported; submit a job for its schedule to build it again"
    return None if baseline else "its job has no checked baseline library"


def _kernel_of(best: Best) -> object:
    return best.generator_version, best.trial.schedule


def _refuse_if_changed(served: Best | None, change: Change) -> None:
    if change.expected_change in (None, served.id if served else 0):
        return
    now = "nothing is served now"
    if served:
        author = served.actor or f"job {served.trial.job_id}"
        now = f"trial {served.trial_id} is served now, since change {served.id} ({served.reason}, by {author})"
    raise Conflict(f"what is served has changed meanwhile, so nothing was done: {now}")


def _refuse_if_pinned(served: Best) -> None:
    if served.pinned:
        raise Conflict(f"{served.actor} pinned the best on {served.device_class}: unpin it first")


def _serve_again(session: Session, row: Best, reason: str, change: Change, actor: str, pinned: bool) -> Best:
    return bests.append(session, row.trial, row.baseline_trial_id, reason, actor=actor, note=change.note, pinned=pinned)


def _served(session: Session, workload: Workload, change: Change) -> Best:
    bests.lock(session, workload.hash)
    served = bests.of_workload(session, workload.hash)
    chosen = served[_choose(session, [best.trial for best in served], change, "best for this workload")]
    _refuse_if_changed(chosen, change)
    return chosen


def _chosen_trial(session: Session, workload: Workload, choice: Choice) -> Trial:
    if choice.job:
        job = find_job(session, choice.job)
        if job.workload_hash != workload.hash:
            raise NotFound(f"this workload has no job {choice.job!r}")
        winners = [task.best_trial for task in job.own_tasks if task.best_trial]
        return winners[_choose(session, winners, choice, f"result of job {job.id}")]
    if choice.trial is None:
        raise InputError("name the trial or the job whose schedule is to be served")
    trial = trial_of(session, workload, choice.trial)
    _choose(session, [trial], choice, f"trial {trial.id}")
    return trial


def trial_of(session: Session, workload: Workload, trial_id: int) -> Trial:
    trial = session.get(Trial, trial_id)
    if trial is None or trial.task.workload_hash != workload.hash:
        raise NotFound(f"this workload has no trial with the id {trial_id}")
    return trial


def _choose(session: Session, trials: Sequence[Trial], change: Change, what: str) -> int:
    """The place in the list of the one trial that has the device and threads asked for."""
    device_class = results.class_of(session, change.device) if change.device else None
    places = [(trial.task.device_class, trial.task.threads) for trial in trials]
    fitting = [place for place in places if device_class in (None, place[0]) and change.threads in (None, place[1])]
    if len(fitting) == 1:
        return places.index(fitting[0])
    listed = "; ".join(f"device {name}, threads {threads}" for name, threads in sorted(fitting or places))
    if fitting:
        raise InputError(f"there is more than one {what}: choose from {listed}")
    raise NotFound(f"there is no {what}" + (f" there, only with {listed}" if places else " yet"))
