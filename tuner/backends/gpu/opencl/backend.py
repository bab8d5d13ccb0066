"""The OpenCL back end."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.operators import Operator
from ragtune.runtime.executors.gpu.plan import GpuImage
from ragtune.runtime.target import Target
from tuner.backends.gpu.backend import GpuBackend
from tuner.backends.gpu.opencl.features import TeamCounter, features_of
from tuner.backends.gpu.opencl.nodes import Kernel, Plan
from tuner.backends.gpu.opencl.space import space_of
from tuner.backends.gpu.opencl.tiling import plan_of
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space


class OpenClBackend(GpuBackend[Kernel]):
    generator_version = 4
    counter = TeamCounter

    def plan(self, operator: Operator, schedule: Schedule, target: Target) -> Plan:
        return plan_of(operator, schedule, target)

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(operator, target)

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(plan_of(operator, schedule, target), batches)

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.gpu.opencl.source import generate

        image = GpuImage(*generate(plan_of(operator, schedule, target)))
        return self.packaged(operator, schedule, target, image, {})
