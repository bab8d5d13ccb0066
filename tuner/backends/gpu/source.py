"""From a plan to TIR, and through TVM to CUDA or OpenCL source. This is the GPU back end's only way into TVM."""

from __future__ import annotations

import os
from importlib import resources

import tvm

from ragtune.runtime.executors.gpu.plan import Launch, LaunchPlan
from tuner.backends.gpu.builder import Code
from tuner.backends.gpu.contraction import emit_contraction
from tuner.backends.gpu.dialects import SourceDialect
from tuner.backends.gpu.loops import emit_loops
from tuner.backends.gpu.nodes import Kernel
from tuner.backends.gpu.online_softmax import OnlineSoftmax
from tuner.backends.gpu.plan import Plan
from tuner.backends.gpu.prelude import emit_prelude, own_piece
from tuner.lowering.algebra import extent_of
from tuner.lowering.stages import Contraction, SoftmaxContraction
from tuner.lowering.tiles import TiledStage, find


def generate(plan: Plan, dialect: SourceDialect) -> tuple[str, LaunchPlan]:
    functions, launches = {}, []
    if plan.has_prelude:
        code, words = emit_prelude(plan, dialect)
        functions["prelude"] = code.function("prelude", restrict=False)
        launches.append(Launch("prelude", code.threads, 4 * words, tuple(code.parameters), (), by_segment=False))
    for kernel in plan.kernels:
        code, group = _emit_kernel(plan, kernel, dialect), kernel.group
        # A compiler may move a restricted pointer's loads above the barrier that waits for another thread's stores.
        functions[kernel.name] = code.function(kernel.name, restrict=len(group.stages) == 1)
        chunks = tuple((extent_of(plan.symbols.dims[index]), size) for index, size in kernel.sizes)
        shape = (kernel.threads, 4 * kernel.shared_words)
        launches.append(Launch(kernel.name, *shape, tuple(code.parameters), chunks, by_segment=not group.over_tokens))
    names = [stage.target.name for stage in plan.stages if not plan.symbols.is_argument(stage.target.name)]
    scratch = {name: tuple(map(extent_of, plan.storage.dims(name))) for name in names}
    return _source(functions, plan, dialect), LaunchPlan(tuple(launches), scratch, tables=1 + len(plan.tables))


def _emit_kernel(plan: Plan, kernel: Kernel, dialect: SourceDialect) -> Code:
    code = Code(dialect, kernel.threads, kernel.shared_words)
    with own_piece(code, plan, kernel) as scope:
        for number, tiled in enumerate(find(kernel.body, TiledStage)):
            if number:
                code.barrier()
            if isinstance(tiled.stage, Contraction):
                emit_contraction(scope, tiled.body)
            elif isinstance(tiled.stage, SoftmaxContraction):
                OnlineSoftmax(scope, tiled.body).emit()
            else:
                emit_loops(scope, tiled.body, kernel.chunks)
    return code


def _source(functions: dict[str, object], plan: Plan, dialect: SourceDialect) -> str:
    # Where there is a CUDA driver and toolkit, TVM would compile its own text at once, which lacks our header.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    target = tvm.target.Target(dialect.tvm_target(plan.target))
    build = tvm.get_global_func(f"target.build.{target.kind.name}")
    parts = [resources.files(__package__).joinpath(dialect.header).read_text()]
    for name, function in functions.items():
        text = build(tvm.IRModule({name: function}), target).inspect_source()
        # What comes before the definition needs the CUDA toolkit's headers, and ours stands in for it.
        parts.append(text[text.rindex(dialect.kernel_start) :].strip() + "\n")
    return "\n".join(parts)
