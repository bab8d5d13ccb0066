"""A GPU back end's answers, each read from a schedule's plan."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from ragtune.operators import Operator
from ragtune.runtime.bundle import digest_of
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.plan import GpuImage
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from tuner.backends.base import Backend, Work
from tuner.backends.blocks import lengths_around
from tuner.backends.gpu.accounting import Counter
from tuner.backends.gpu.plan import Kernel, Plan
from tuner.backends.packaging import bundle_of
from tuner.ops import program_of
from tuner.ops.samples import Lengths
from tuner.space import Schedule


class GpuBackend(Backend, Generic[Kernel]):
    """`threads` counts a CPU's, and means nothing here."""

    device_kind = "GPU"
    hosts_models = True
    model_storage, model_tokens = "bfloat16", 1 << 16
    counter: type[Counter]

    @abstractmethod
    def plan(self, operator: Operator, schedule: Schedule, target: Target) -> Plan[Kernel]: ...

    def local_target(self, device: str) -> Target:
        return get_executor(device).target(device)

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        return lengths_around(self.plan(operator, schedule, target).boundaries())

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        return self.plan(operator, schedule, target).describe()

    def work(self, operator: Operator, schedule: Schedule, target: Target, batches: Sequence[Lengths]) -> list[Work]:
        plan, precision = self.plan(operator, schedule, target), program_of(operator).precision
        works = [self.counter(plan, kernel, batch).work() for batch in batches for kernel in plan.kernels]
        return [Work(precision if each.multiplies else None, each.useful, each.computed) for each in works]

    def packaged(
        self, operator: Operator, schedule: Schedule, target: Target, image: GpuImage, provenance: Mapping[str, Any]
    ) -> bytes:
        binary = image.to_bytes()
        library = Library(
            digest=digest_of(binary),
            target=target,
            threads=1,
            schedule=dict(schedule),
            generator_version=self.generator_version,
            provenance=dict(provenance),
        )
        return bundle_of(operator, library, binary)
