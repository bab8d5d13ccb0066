"""The CUDA back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.executors.gpu.device import generation_of
from ragtune.runtime.executors.gpu.triton_source import triton_library
from ragtune.runtime.target import Target
from tuner.backends.gpu.backend import GpuBackend
from tuner.backends.gpu.cuda.arithmetic import has_tensor_cores
from tuner.backends.gpu.cuda.compiler import compile_image
from tuner.backends.gpu.cuda.features import TileCounter, features_of
from tuner.backends.gpu.cuda.nodes import Kernel, Plan
from tuner.backends.gpu.cuda.source import generate
from tuner.backends.gpu.cuda.space import space_of
from tuner.backends.gpu.cuda.tiling import plan_of
from tuner.backends.signature import signature_of
from tuner.ops import program_of
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space

_SHARED_KIB = {
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    88: 99,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    110: 227,
    120: 99,
    121: 99,
}
"""A block's limit for each architecture, from NVIDIA's table of compute capabilities."""


class CudaBackend(GpuBackend[Kernel]):
    generator_version = 5
    counter = TileCounter
    compiler = "triton"

    def target_named(self, architecture: str) -> Target:
        shared = {f"sm_{number}": kib << 10 for number, kib in _SHARED_KIB.items()}
        if architecture not in shared:
            raise InputError(f"Triton does not compile for {architecture!r}: the choices are {', '.join(shared)}")
        limits = {"block_threads": 1024, "shared_bytes": shared[architecture]}
        return Target.model_validate(
            {"backend": "cuda", "arch": "cuda", "isa": architecture, "model": "nvidia"} | limits
        )

    def check_target(self, target: Target) -> None:
        if generation_of(target.isa) < min(_SHARED_KIB):
            raise InputError(f"CUDA needs sm_{min(_SHARED_KIB)} or later, and this GPU is {target.isa}")

    def precisions(self, target: Target) -> set[str]:
        return {"float32", "bfloat16", "int8"} if has_tensor_cores(target) else {"float32"}

    def require_compiler(self) -> None:
        triton_library()

    def plan(self, operator: Operator, schedule: Schedule, target: Target) -> Plan:
        return plan_of(operator, schedule, target)

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(operator, target)

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(plan_of(operator, schedule, target), batches)

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        plan = plan_of(operator, schedule, target)
        image, usage = compile_image(generate(plan), plan, signature_of(program_of(operator)))
        report = {name: asdict(each) for name, each in usage.items()}
        return self.packaged(operator, schedule, target, image, {"assembler": report})
