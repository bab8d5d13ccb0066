"""From a plan to a bundle."""

from __future__ import annotations

from ragtune.operators import Operator
from ragtune.runtime.bundle import digest_of
from ragtune.runtime.executors.gpu.plan import GpuImage
from ragtune.runtime.manifest import Library
from tuner.backends.gpu.dialects import SourceDialect
from tuner.backends.gpu.plan import Plan
from tuner.backends.gpu.source import generate
from tuner.backends.packaging import bundle_of
from tuner.space import Schedule


def build_bundle(
    operator: Operator, schedule: Schedule, plan: Plan, dialect: SourceDialect, generator_version: int
) -> bytes:
    source, launches = generate(plan, dialect)
    compiled = dialect.finish(source, plan.target)
    binary = GpuImage(compiled.source, launches, compiled.binary).to_bytes()
    library = Library(
        digest=digest_of(binary),
        target=plan.target,
        threads=1,
        schedule=dict(schedule),
        generator_version=generator_version,
        provenance=compiled.provenance,
    )
    return bundle_of(operator, library, binary)
