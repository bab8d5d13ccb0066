"""The policies of a job that tunes a whole model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

from sqlalchemy.orm import Session

import ragtune
from db import uploads
from db.models import Job, Task, Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.base import device_to_load
from service.context import Service
from service.errors import NotFound
from service.jobs import placement
from service.models import bundles, importing, tasks
from service.models.lengths import fitted
from service.models.variants import graph_of
from service.models.views import ProfileView, profile_of
from service.policies.base import Binaries, JobPolicy
from wire.assembly import read_assembly


class ModelJob(JobPolicy):
    default_trials = 192
    can_be_a_kernel = False

    def prepare(self, service: Service, workload: ragtune.Workload, devices: Sequence[str]) -> ragtune.Workload:
        return importing.compile_for(service, workload, devices)

    def admit(self, session: Session, workload: ragtune.Workload) -> str | None:
        operator = workload.operator.canonical()
        uploads.hold(session, operator["digest"])
        try:
            graph = graph_of(session, operator)
        except NotFound as error:
            raise InputError(str(error)) from None
        return fitted(workload, graph.steps.max_length)[1]

    def opening_tasks(self, session: Session, job: Job) -> list[Task]:
        named = placement.boards_for(session, job.devices, tasks.can_host)
        return tasks.with_kernels(session, job, placement.tasks_on(job, named, tasks.require_host))

    def write_bundle(self, session: Session, workload: Workload, binaries: Binaries, file: IO[bytes]) -> None:
        bundles.write_bundle(session, workload, binaries, file)

    def usage(self, binary: bytes) -> dict[str, Any]:
        assembly = read_assembly(binary)
        graph, device = assembly.graph, device_to_load(read_bundle(each).manifest for each in assembly.kernels[:1])
        arguments = [*(one.name for one in graph.steps.inputs if not one.optional), "offsets"]
        usage = {"constants": [], "arguments": arguments, "text_method": graph.text and graph.text.method}
        return usage | ({"device": device} if device else {})

    def require_default(self) -> None:
        raise NotFound("this model has no checked result yet: tune it, with 0 trials for the default schedules")

    def profiles(self, session: Session, job: Job) -> list[ProfileView]:
        return [profile_of(session, whole) for whole in job.own_tasks]

    def kernel_numbers(self, count: int) -> list[int]:
        return list(range(max(count, 1)))

    def built_for(self, operator: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"kind": operator["kind"]}


class QualityJob(ModelJob):
    """Which kernels it has follows from its plan."""

    default_trials = 48  # Most of the gain is the plan's.

    def opening_tasks(self, session: Session, job: Job) -> list[Task]:
        named = placement.boards_for(session, job.devices, tasks.can_host)
        wholes = placement.tasks_on(job, named, tasks.require_measuring_host)
        if len(wholes) > 1:
            raise InputError("a quality is searched for one device class at a time, as each needs its own precisions")
        tasks.held_knobs(session, job)
        return wholes if job.schedule is None else tasks.with_kernels(session, job, wholes)

    def kernel_numbers(self, count: int) -> list[int]:
        return list(range(count))
