"""How the commands treat a workload of one operator, and one of a whole model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ragtune import Job, Workload
from service.cli.kernel_results import print_kernel_job
from service.cli.model_results import print_model_job
from service.models.knobs import joined
from tuner.backends import backend_of

if TYPE_CHECKING:
    from measure.bench.results import Report
    from measure.bench.session import BenchSession


class OneOperator:
    has_original = False
    checker = "workers.check"
    """The module that `ragtune check` runs."""

    def opening(self, job: Job) -> str:
        """What a job does before it has a result."""
        return "building and checking the default schedule"

    def needs_cpu_too(self, backend: str | None) -> bool:
        """Whether a job on this `--backend` needs a CPU's board beside that one."""
        return False

    def schedule_of(self, manifest: Any, device_class: str, kernels: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A job's schedule, from a bundle's manifest and the schedules of its kernels."""
        return kernels[0]

    def print_job(self, job: Job, out: Path | None) -> None:
        print_kernel_job(job, out)

    def bench(
        self, session: BenchSession, path: str, workload: Workload, seconds: float, thorough: bool, _: Sequence[str]
    ) -> Report:
        return session.bench(Path(path).read_bytes(), workload, seconds, "thorough" if thorough else "normal")


class WholeModel:
    has_original = True
    checker = "workers.check_model"

    def opening(self, job: Job) -> str:
        if job.operator.get("quality") and not job.layers:
            return "choosing each layer's precision"
        return "building each kernel's default schedule, and checking the whole model"

    def needs_cpu_too(self, backend: str | None) -> bool:
        return backend is not None and not backend_of(backend).hosts_models

    def schedule_of(self, manifest: Any, device_class: str, kernels: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {**manifest.plan, **dict(manifest.chunkings.get(device_class, ())), **joined(kernels)}

    def print_job(self, job: Job, out: Path | None) -> None:
        print_model_job(job, out)

    def bench(
        self, session: BenchSession, path: str, workload: Workload, seconds: float, _: bool, originals: Sequence[str]
    ) -> Report:
        return session.bench_model([path], originals, workload, seconds)[0]


def kind_of(workload: Workload | Job) -> OneOperator | WholeModel:
    return WholeModel() if workload.operator.kind == "model" else OneOperator()
