"""From a plan to a bundle."""

from __future__ import annotations

import re
from dataclasses import asdict

from ragtune.operators import Operator
from ragtune.runtime.bundle import digest_of
from ragtune.runtime.gpu.plan import Image
from ragtune.runtime.manifest import Library
from tuner.backends.gpu.nvrtc import Usage, compile_cuda
from tuner.backends.gpu.plan import Plan
from tuner.backends.gpu.source import generate
from tuner.backends.packaging import bundle_of
from tuner.space import Schedule


def _assembled(source: str, architecture: str) -> tuple[str, bytes, dict[str, Usage]]:
    """The assembler spills a few registers to fit in one more block, unless it is told that one block will do."""
    cubin, usage = compile_cuda(source, architecture)
    if spilling := "|".join(name for name, each in usage.items() if each.spilled_bytes):
        source = re.sub(rf"(__launch_bounds__\(\d+)(\) (?:{spilling})\()", r"\1, 1\2", source)
        cubin, usage = compile_cuda(source, architecture)
    return source, cubin, usage


def build_bundle(operator: Operator, schedule: Schedule, plan: Plan, generator_version: int) -> bytes:
    source, launches = generate(plan)
    source, cubin, usage = _assembled(source, plan.target.isa) if plan.target.backend == "cuda" else (source, b"", {})
    binary = Image(source, launches, cubin).to_bytes()
    library = Library(
        digest=digest_of(binary),
        target=plan.target,
        threads=1,
        schedule=dict(schedule),
        generator_version=generator_version,
        provenance={"assembler": {name: asdict(each) for name, each in usage.items()}} if usage else {},
    )
    return bundle_of(operator, library, binary)
