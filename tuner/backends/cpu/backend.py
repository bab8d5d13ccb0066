"""The CPU back end's answers, each read from a schedule's plan."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.target import INSTRUCTION_SETS, Target, host_arch
from ragtune.toolchain import c_compiler
from tuner.backends.base import Backend, PeakLoop, Work
from tuner.backends.blocks import lengths_around
from tuner.backends.cpu.accounting import work_of
from tuner.backends.cpu.features import features_of
from tuner.backends.cpu.microkernels import micro_kernels
from tuner.backends.cpu.space import space_of
from tuner.backends.cpu.tiling import plan_of
from tuner.backends.cpu.variants import choices_of, describe_rewrites
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space


class CpuBackend(Backend):
    device_kind = "CPU"
    generator_version = 6
    hosts_models = True

    def precisions(self, target: Target) -> set[str]:
        return {kernel.packing.dtype for kernel in micro_kernels("int8", target).values()}

    def weight_grid(self, target: Target) -> str:
        fastest = list(micro_kernels("int8", target).values())[-1]
        return "short sums" if fastest.packing.short_sums else "bytes"

    def local_target(self, device: str) -> Target:
        return get_executor(device).target(device)

    def check_target(self, target: Target) -> None:
        if target.isa not in INSTRUCTION_SETS.get(target.arch, ()):
            raise InputError(f"there is no code generator for this CPU: the choices are {', '.join(INSTRUCTION_SETS)}")

    def require_compiler(self) -> None:
        c_compiler(host_arch())

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(operator, target, threads)

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(plan_of(operator, schedule, target), threads, batches)

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        return lengths_around(plan_of(operator, schedule, target).boundaries())

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        return plan_of(operator, schedule, target).describe()

    def rewrites(self, operator: Operator, schedule: Schedule, target: Target) -> list[str]:
        return describe_rewrites(choices_of(operator, schedule))

    def rewritten_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[dict[str, int]]:
        return [choice.least_lengths for choice in choices_of(operator, schedule) if choice.nest.symbols.rewrites]

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.cpu.build import build_bundle

        return build_bundle(operator, schedule, plan_of(operator, schedule, target), threads, self.generator_version)

    def work(self, operator: Operator, schedule: Schedule, target: Target, batches: Sequence[Lengths]) -> list[Work]:
        plan = plan_of(operator, schedule, target)
        return [each for batch in batches for each in work_of(plan, batch)]

    def peak_loop(self, operator: Operator, schedule: Schedule, target: Target, arithmetic: str) -> PeakLoop:
        from tuner.backends.cpu.peak import peak_loop

        plan = plan_of(operator, schedule, target)
        return peak_loop(plan.isa, micro_kernels(plan.program.precision, target)[arithmetic])
