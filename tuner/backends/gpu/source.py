"""From a plan to TIR, and through TVM to CUDA or OpenCL source. This is the GPU back end's only way into TVM."""

from __future__ import annotations

import os
import re
from importlib import resources

import tvm

from ragtune.runtime.gpu.plan import Launch, LaunchPlan
from tuner.backends.gpu.contraction import emit_contraction
from tuner.backends.gpu.loops import emit_loops
from tuner.backends.gpu.online_softmax import OnlineSoftmax
from tuner.backends.gpu.plan import Kernel, Plan
from tuner.backends.gpu.prelude import emit_prelude, own_piece
from tuner.backends.gpu.tir import UNROLLED, Code
from tuner.lowering.algebra import extent_of
from tuner.lowering.stages import Contraction, SoftmaxContraction


def generate(plan: Plan) -> tuple[str, LaunchPlan]:
    functions, launches = {}, []
    if plan.sorts or plan.tables:
        code, words = emit_prelude(plan)
        functions["prelude"] = code.function("prelude", restrict=False)
        launches.append(Launch("prelude", code.threads, 4 * words, tuple(code.parameters), (), by_segment=False))
    for kernel in plan.kernels:
        code, group = _emit_kernel(plan, kernel), kernel.group
        # A compiler may move a restricted pointer's loads above the barrier that waits for another thread's stores.
        functions[kernel.name] = code.function(kernel.name, restrict=len(group.stages) == 1)
        chunks = tuple((extent_of(plan.dims[index]), size) for index, size in kernel.chunks.items())
        shape = (kernel.threads, 4 * kernel.shared_words)
        launches.append(Launch(kernel.name, *shape, tuple(code.parameters), chunks, by_segment=not group.over_tokens))
    names = [stage.target.name for stage in plan.stages if not plan.symbols.is_argument(stage.target.name)]
    scratch = {name: tuple(map(extent_of, plan.storage.dims(name))) for name in names}
    return _source(functions, plan), LaunchPlan(tuple(launches), scratch, tables=1 + len(plan.tables))


def _emit_kernel(plan: Plan, kernel: Kernel) -> Code:
    code = Code(plan.target.backend, kernel.threads, kernel.shared_words)
    with own_piece(code, plan, kernel) as frame:
        for number, stage in enumerate(kernel.group.stages):
            if number:
                code.barrier()
            if isinstance(stage, Contraction):
                emit_contraction(frame, stage)
            elif isinstance(stage, SoftmaxContraction):
                OnlineSoftmax(frame, stage).emit()
            else:
                emit_loops(frame, stage)
    return code


def _source(functions: dict[str, object], plan: Plan) -> str:
    # Where there is a CUDA driver and toolkit, TVM would compile its own text at once, which lacks our header.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    backend = plan.target.backend
    target = tvm.target.Target({"kind": backend, **({"arch": plan.target.isa} if backend == "cuda" else {})})
    parts = [resources.files(__package__).joinpath(f"{backend}.h").read_text()]
    for name, function in functions.items():
        text = tvm.get_global_func(f"target.build.{backend}")(tvm.IRModule({name: function}), target).inspect_source()
        # What comes before the definition needs the CUDA toolkit's headers, and ours stands in for it.
        parts.append(text[text.rindex('extern "C"' if backend == "cuda" else "__kernel") :].strip() + "\n")
    source = "\n".join(parts)
    if backend == "opencl" and plan.target.isa != "opencl-cpu":  # TVM marks unrolled loops only in CUDA
        source = re.sub(rf"^( *)(for \(int {UNROLLED}(_\d+)? )", r"\1#pragma unroll\n\1\2", source, flags=re.MULTILINE)
    return source
