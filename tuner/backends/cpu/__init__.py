"""The CPU back end: AVX-512, AVX2, SSE2 and NEON."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends import Lengths
from tuner.backends.blocks import lengths_around
from tuner.backends.cpu.describe import describe_plan
from tuner.backends.cpu.features import features_of
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.space import space_of
from tuner.space import Schedule, Space


class CpuBackend:
    generator_version = 3

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(operator, target, threads)

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(Plan(operator, schedule, target), threads, batches)

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        return lengths_around(Plan(operator, schedule, target).boundaries())

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        return describe_plan(Plan(operator, schedule, target))

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.cpu.build import build_bundle

        return build_bundle(operator, schedule, Plan(operator, schedule, target), threads, self.generator_version)
