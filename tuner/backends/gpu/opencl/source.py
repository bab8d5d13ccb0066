"""From a plan to TIR, and through TVM to OpenCL source. This is the back end's only way into TVM."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import resources

import tvm

from ragtune.runtime.executors.gpu.device import ITEM_BYTES
from ragtune.runtime.executors.gpu.plan import PRELUDE, Extent, Launch, LaunchPlan
from tuner.backends.gpu.nodes import SortedScatter
from tuner.backends.gpu.opencl.builder import UNROLLED, Code
from tuner.backends.gpu.opencl.contraction import emit_contraction
from tuner.backends.gpu.opencl.loops import emit_loops
from tuner.backends.gpu.opencl.nodes import Kernel, Plan, Ranking
from tuner.backends.gpu.opencl.online_softmax import OnlineSoftmax
from tuner.backends.gpu.opencl.prelude import emit_prelude, own_piece
from tuner.backends.gpu.opencl.scattering import MERGED_A_THREAD, emit_merge, emit_places, emit_scatter
from tuner.lowering.algebra import extent_of
from tuner.lowering.stages import Contraction, SoftmaxContraction
from tuner.lowering.tiles import TiledStage, find
from tuner.ops.ir import Tensor

_Written = tuple[Launch, object]
"""A launch, and its function in TIR."""


def generate(plan: Plan) -> tuple[str, LaunchPlan]:
    written = [_prelude(plan)] if plan.has_prelude else []
    for kernel in plan.kernels:
        if kernel.scatter:
            written += _scatter(plan, kernel, kernel.scatter)
        else:
            written.append(_kernel(plan, kernel))
    source = _source({launch.kernel: function for launch, function in written}, plan)
    scratch = _scratch(plan)
    return source, LaunchPlan(
        launches=tuple(launch for launch, _ in written),
        scratch={name: shape for name, (_, shape) in scratch.items()},
        tables=1 + len(plan.tables),
        batch_wide=tuple(name for name, (tensor, _) in scratch.items() if tensor.batch_wide),
        entries=plan.entries,
    )


def _scratch(plan: Plan) -> dict[str, tuple[Tensor, tuple[Extent, ...]]]:
    """The tensor that each intermediate is laid out by, and its shape in words."""

    def laid_out(tensor: Tensor, words: int) -> tuple[Tensor, tuple[Extent, ...]]:
        shape = tuple(map(extent_of, plan.storage.dims(tensor.name)))
        return tensor, (*shape, words) if words > 1 else shape

    tensors = [each for stage in plan.stages for each in stage.targets if not plan.symbols.is_argument(each.name)]
    found = {each.name: laid_out(each, ITEM_BYTES[plan.storage.dtype(each.name)] // 4) for each in tensors}
    for team in find(plan.kernels, Ranking):
        if not team.in_shared:
            found[team.heaps] = laid_out(team.stage.target, team.size * team.slot_words)
    return found


def _prelude(plan: Plan) -> _Written:
    code, words = emit_prelude(plan)
    launch = Launch(PRELUDE, code.threads, 4 * words, tuple(code.parameters), (), by_segment=False)
    return launch, code.function(launch.kernel, restrict=False)


def _kernel(plan: Plan, kernel: Kernel) -> _Written:
    code, group = Code(kernel.threads, kernel.shared_words), kernel.group
    with own_piece(code, plan, kernel) as scope:
        for number, tiled in enumerate(find(kernel.body, TiledStage)):
            if number:
                code.barrier()
            if isinstance(tiled.stage, Contraction):
                emit_contraction(scope, tiled.body)
            elif isinstance(tiled.stage, SoftmaxContraction):
                OnlineSoftmax(scope, tiled.body).emit()
            else:
                emit_loops(scope, tiled, kernel.chunks)
        # Without this PoCL takes a branch near the end for the test that the block has a piece, and so sends all of the
        # block's threads the way that the first one went.
        if code.has_barriers:
            code.barrier()
    chunks = tuple((extent_of(plan.symbols.dims[index]), size) for index, size in kernel.sizes)
    shape = (kernel.threads, 4 * kernel.shared_words)
    launch = Launch(kernel.name, *shape, tuple(code.parameters), chunks, by_segment=not group.over_tokens)
    # A compiler may move a restricted pointer's loads above the barrier that waits for another thread's stores.
    restrict = len(group.stages) == 1 and all(team.in_shared for team in find(kernel.body, Ranking))
    return launch, code.function(kernel.name, restrict)


def _scatter(plan: Plan, kernel: Kernel, node: SortedScatter) -> list[_Written]:
    def written(name: str, code: Code, words: int, chunks: Sequence[tuple[Extent, int]], each: int) -> _Written:
        entries = node.stage.target.name, code.threads * each
        launch = Launch(name, code.threads, 4 * words, tuple(code.parameters), tuple(chunks), False, entries)
        return launch, code.function(name, restrict=True)

    places, merge, scatter = (Code(kernel.threads, words) for words in (kernel.shared_words, 0, 0))
    emit_places(places, plan, node)
    emit_merge(merge, node)
    emit_scatter(scatter, plan, node)
    lanes = [(extent_of(plan.symbols.dims[index]), width) for index, width in node.lane_widths]
    return [
        written(f"{kernel.name}_places", places, kernel.shared_words, (), 1),
        written(f"{kernel.name}_merge", merge, 0, (), MERGED_A_THREAD),
        written(kernel.name, scatter, 0, lanes, 1),
    ]


def _source(functions: dict[str, object], plan: Plan) -> str:
    build = tvm.get_global_func("target.build.opencl")
    parts = [resources.files(__package__).joinpath("opencl.h").read_text()]
    for name, function in functions.items():
        text = build(tvm.IRModule({name: function}), tvm.target.Target({"kind": "opencl"})).inspect_source()
        parts.append(text[text.rindex("__kernel") :].strip() + "\n")
    source = "\n".join(parts)
    if plan.target.isa == "opencl-cpu":
        return source
    # TVM does not mark the loops to unroll.
    return re.sub(rf"^( *)(for \(int {UNROLLED}(_\d+)? )", r"\1#pragma unroll\n\1\2", source, flags=re.MULTILINE)
