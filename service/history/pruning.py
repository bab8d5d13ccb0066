"""Deleting old trials and binaries. Whatever is or was a best, or is a job's result, stays whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool
from sqlalchemy.orm import Session

from db import bests, history, jobs, pruning, uploads
from db.clock import now
from db.models import Job, Upload
from ragtune.validation import AtMost, Counted
from service.context import Service
from service.errors import Conflict
from wire.messages import Digest


class Expected(Counted):
    """What a dry run gave."""

    model_config = ConfigDict(extra="forbid")

    trials: Annotated[int, Field(strict=True, ge=0)]
    models: Annotated[list[Digest], Field(fail_fast=True, description="Their digests."), AtMost(100_000)]


class PruneRequest(Counted):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    older_than_days: Annotated[float, Field(strict=True, ge=0, le=36_500, description="Since the job ended.")]
    keep_trials: Annotated[StrictBool, Field(description="Delete only their binaries.")] = False
    dry_run: Annotated[StrictBool, Field(description="Count, and delete nothing.")] = False
    details: Annotated[StrictBool, Field(description="Name the models, and the jobs that are left alone.")] = False
    expected: Annotated[Expected | None, Field(description="It is a 409 if more than this would be deleted.")] = None


class NamedModel(BaseModel):
    digest: str
    name: str


class Pruned(BaseModel):
    trials: int = 0
    binaries: int = 0
    bytes: int = 0
    models: Annotated[int, Field(description="Uploads that gave no result, and that no job needs.")] = 0
    jobs_in_use: Annotated[int, Field(description="Left alone, since their operator is being tuned.")] = 0
    deleted_models: Annotated[list[NamedModel] | None, Field(description="With `details`.")] = None
    skipped_jobs: Annotated[list[str] | None, Field(description="With `details`.")] = None


@dataclass(frozen=True)
class _Scope:
    """It is listed once, so that what is imported later is in neither the preview nor the prune."""

    cutoff: float
    job_ids: Sequence[str]
    models: frozenset[str]
    jobs_in_use: frozenset[str] = frozenset()
    """Those that a preview left alone."""


def prune(service: Service, request: PruneRequest) -> Pruned:
    with service.read() as session:
        cutoff = now(session) - request.older_than_days * 86_400
        scope = _Scope(cutoff, pruning.ended_before(session, cutoff), frozenset(uploads.unused(session, cutoff)))
    if request.expected:
        found = _Pruner(scope, request.keep_trials, dry_run=True).run(service)
        models = found.deleted_models or []
        others = [model.name for model in models if model.digest not in request.expected.models]
        if others or found.trials > request.expected.trials:
            more = f"the model {others[0]}" if others else f"{found.trials:,} trials"
            raise Conflict(f"this would now delete {more}, which the preview did not show, so nothing was deleted")
        shown = frozenset(model.digest for model in models)
        scope = replace(scope, models=shown, jobs_in_use=frozenset(found.skipped_jobs or ()))
    pruned = _Pruner(scope, request.keep_trials, request.dry_run).run(service)
    return pruned if request.details else pruned.model_copy(update={"deleted_models": None, "skipped_jobs": None})


class _Pruner:
    """For one run."""

    def __init__(self, scope: _Scope, keep_trials: bool, dry_run: bool) -> None:
        self._scope, self._keep_trials, self._dry_run = scope, keep_trials, dry_run
        self._trials = 0
        self._freed: dict[str, int] = {}
        """The size of each binary."""
        self._released = Counter[str]()
        """In a dry run, how many rows would stop naming each binary."""

    def run(self, service: Service) -> Pruned:
        """A job at a time, so that no lock is held for long."""
        begin = service.read if self._dry_run else service.write
        skipped = []
        for job_id in self._scope.job_ids:
            with begin() as session:
                job = jobs.get(session, job_id) if self._dry_run else jobs.lock(session, job_id)
                if job is None or self._is_in_use(session, job):
                    skipped.append(job_id)
                else:
                    self._prune_job(session, job)
        with begin() as session:
            models = self._prune_rest(session)
        return Pruned(
            trials=self._trials,
            binaries=len(self._freed),
            bytes=sum(self._freed.values()),
            models=len(models),
            jobs_in_use=len(skipped),
            deleted_models=models,
            skipped_jobs=skipped,
        )

    def _is_in_use(self, session: Session, job: Job) -> bool:
        """A running job's final round takes binaries from earlier jobs, and equal builds share one."""
        operators = [workload.operator_hash for workload in history.workloads_of(job)]
        return job.id in self._scope.jobs_in_use or pruning.is_being_tuned(session, operators)

    def _prune_job(self, session: Session, job: Job) -> None:
        if not self._dry_run:
            for workload in history.workloads_of(job):
                bests.lock(session, workload.hash)
        kept = history.results_of(session, job)
        old = {key: digest for key, digest in pruning.binaries_by_trial(session, job).items() if key not in kept}
        digests = Counter(filter(None, old.values()))
        if not self._keep_trials:
            self._trials += len(old)
        if self._dry_run:
            self._released.update(digests)
        elif chosen := [key for key, digest in old.items() if digest or not self._keep_trials]:
            pruning.drop_trials(session, job, chosen, self._keep_trials)
            self._freed |= pruning.drop_unused_binaries(session, list(digests))

    def _prune_rest(self, session: Session) -> list[NamedModel]:
        """What belongs to no job: unused models, which it returns, stray binaries and boards' old timings."""
        cutoff = self._scope.cutoff
        if self._dry_run:
            digests: Sequence[str] = [one for one in uploads.unused(session, cutoff) if one in self._scope.models]
        else:
            digests = uploads.lock_unused(session, self._scope.models, cutoff)
        models = [NamedModel(digest=one, name=session.get_one(Upload, one).name) for one in digests]
        pieces = uploads.pieces_of(session, digests)
        # A board uploads a binary a moment before any row names it.
        orphans = {} if pruning.any_round_is_leased(session) else pruning.unused_binaries(session, cutoff)
        if self._dry_run:
            self._released.update(pieces)
            counts, sizes = pruning.references(session, list(self._released))
            self._freed = orphans | {one: size for one, size in sizes.items() if counts[one] <= self._released[one]}
        else:
            uploads.drop(session, digests)
            self._freed |= pruning.drop_unused_binaries(session, [*orphans, *pieces])
            pruning.drop_control_timings(session, cutoff)
        return models
