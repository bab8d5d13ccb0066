"""The GPU back end's answers, each read from a schedule's plan."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.target import Target
from tuner.backends.base import Backend, Work
from tuner.backends.blocks import lengths_around
from tuner.backends.gpu.accounting import work_of
from tuner.backends.gpu.dialects import CUDA, OPENCL, SourceDialect
from tuner.backends.gpu.features import features_of
from tuner.backends.gpu.space import space_of
from tuner.backends.gpu.tiling import plan_of
from tuner.ops import program_of
from tuner.ops.extensions import extensions_of
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space


class GpuBackend(Backend):
    """`threads` counts a CPU's, and means nothing here."""

    device_kind = "GPU"
    generator_version = 4
    dialect: SourceDialect

    def local_target(self, device: str) -> Target:
        return get_executor(device).target(device)

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(operator, target)

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(plan_of(operator, schedule, target), batches)

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        return lengths_around(plan_of(operator, schedule, target).boundaries())

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        return plan_of(operator, schedule, target).describe()

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.gpu.build import build_bundle

        plan = plan_of(operator, schedule, target)
        return build_bundle(operator, schedule, plan, self.dialect, self.generator_version)

    def work(self, operator: Operator, schedule: Schedule, target: Target, batches: Sequence[Lengths]) -> list[Work]:
        plan, precision = plan_of(operator, schedule, target), program_of(operator).precision
        works = [each for batch in batches for each in work_of(plan, batch)]
        return [Work(precision if each.multiplies else None, each.useful, each.computed) for each in works]


class CudaBackend(GpuBackend):
    dialect = CUDA

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        self._refuse_extensions(operator)
        return super().space(operator, target, threads)

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        self._refuse_extensions(operator)
        return super().build(operator, schedule, target, threads)

    @staticmethod
    def _refuse_extensions(operator: Operator) -> None:
        if used := extensions_of(operator):
            raise InputError(f"CUDA does not yet take {'; '.join(used)}. Tune this operator for a CPU or for OpenCL")


class OpenClBackend(GpuBackend):
    dialect = OPENCL
