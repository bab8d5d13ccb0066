"""Deleting old trials and binaries. Whatever is or was a best, or is a job's result, stays whole."""

from __future__ import annotations

from collections import Counter
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from db import bests, history, jobs, uploads
from db.clock import now
from db.models import Upload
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


def prune(service: Service, request: PruneRequest) -> Pruned:
    with service.read() as session:
        cutoff = now(session) - request.older_than_days * 86_400
    if request.expected:
        found = _prune(service, request.model_copy(update={"dry_run": True}), cutoff)
        others = [model.name for model in found.deleted_models or () if model.digest not in request.expected.models]
        if others or found.trials > request.expected.trials:
            more = f"the model {others[0]}" if others else f"{found.trials:,} trials"
            raise Conflict(f"this would now delete {more}, which the preview did not show, so nothing was deleted")
    pruned = _prune(service, request, cutoff)
    return pruned if request.details else pruned.model_copy(update={"deleted_models": None, "skipped_jobs": None})


def _prune(service: Service, request: PruneRequest, cutoff: float) -> Pruned:
    """A job at a time, so that no lock is held for long."""
    begin = service.read if request.dry_run else service.write
    with service.read() as session:
        job_ids = history.ended_before(session, cutoff)
    pruned, released, freed, skipped = Pruned(), Counter[str](), dict[str, int](), []
    for job_id in job_ids:
        with begin() as session:
            job = jobs.get(session, job_id) if request.dry_run else jobs.lock(session, job_id)
            # A running job's final round takes binaries from earlier jobs, and equal builds share one.
            if job is None or history.is_being_tuned(session, [one.operator_hash for one in history.workloads_of(job)]):
                skipped.append(job_id)
                continue
            for workload in () if request.dry_run else history.workloads_of(job):
                bests.lock(session, workload.hash)
            kept = history.results_of(session, job)
            old = {key: digest for key, digest in history.binaries_by_trial(session, job).items() if key not in kept}
            digests = Counter(filter(None, old.values()))
            pruned.trials += 0 if request.keep_trials else len(old)
            if request.dry_run:
                released.update(digests)
            elif chosen := [key for key, digest in old.items() if digest or not request.keep_trials]:
                history.drop_trials(session, job, chosen, request.keep_trials)
                freed |= history.drop_unused_binaries(session, list(digests))
    with begin() as session:
        models = uploads.unused(session, cutoff)
        pruned.models, pieces = len(models), uploads.pieces_of(session, models)
        pruned.deleted_models = [NamedModel(digest=one, name=session.get_one(Upload, one).name) for one in models]
        # A board uploads a binary a moment before any row names it.
        orphans = {} if history.any_round_is_leased(session) else history.unused_binaries(session, cutoff)
        if request.dry_run:
            released.update(pieces)
            counts, sizes = history.references(session, list(released))
            freed = orphans | {digest: size for digest, size in sizes.items() if counts[digest] <= released[digest]}
        else:
            uploads.drop(session, models)
            freed |= history.drop_unused_binaries(session, [*orphans, *pieces])
            history.drop_control_timings(session, cutoff)
    pruned.binaries, pruned.bytes = len(freed), sum(freed.values())
    pruned.jobs_in_use, pruned.skipped_jobs = len(skipped), skipped
    return pruned
