"""From a plan to a bundle. This is the only way into TVM."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm

from ragtune.operators import Operator
from ragtune.runtime.bundle import digest_of
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import INSTRUCTION_SETS
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.library import LibraryEmitter
from tuner.backends.cpu.linker import link
from tuner.backends.cpu.llvm import Code
from tuner.backends.cpu.microkernels.record import MicroKernel
from tuner.backends.cpu.plan import Plan
from tuner.backends.packaging import bundle_of
from tuner.lowering.algebra import reads
from tuner.space import Schedule


def compile_plan(plan: Plan) -> Any:
    return compile_code(LibraryEmitter(plan).emit(), plan.isa, plan.micro_kernels)


def compile_code(code: Code, isa: Isa, kernels: Iterable[MicroKernel]) -> Any:
    """TVM's LLVM module. The code is already tiled and vectorised, and a higher level would only unroll it more."""
    target = tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": isa.triple,
            "mcpu": isa.cpu,
            "mattr": [kernel.llvm_features for kernel in kernels if kernel.llvm_features],
            "opt-level": 1,
        }
    )
    module = tvm.IRModule({name: function.with_attr("target", target) for name, function in code.functions.items()})
    return tvm.get_global_func("target.build.llvm")(module, target)


def build_bundle(operator: Operator, schedule: Schedule, plan: Plan, threads: int, generator_version: int) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        kernel = Path(folder, "kernel.o")
        compile_plan(plan).write_to_file(str(kernel), "o")
        binary = link(kernel, plan.target.arch)
    packed, direct = set[str](), set[str]()
    for variant in plan.variants:
        bound = variant.bound_loads
        for stage in variant.nest.stages:
            terms = list(stage.terms)
            if load := bound.get(stage.target.name):
                terms.remove(load.operand.term)
                packed |= {read.tensor for read in reads(load.operand.term)}
            direct |= {read.tensor for read in reads(*terms)}
    extensions = sorted({kernel.extension for kernel in plan.micro_kernels if kernel.extension})
    library = Library(
        digest=digest_of(binary),
        target=plan.target,
        flags=(*INSTRUCTION_SETS[plan.target.arch][plan.target.isa], *extensions),
        threads=threads,
        schedule=dict(schedule),
        generator_version=generator_version,
        packs=tuple(sorted(packed)),
        reads=tuple(tensor.name for tensor in plan.program.inputs if tensor.name in direct),
    )
    return bundle_of(operator, library, binary)
