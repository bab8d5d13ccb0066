"""From a plan to Triton's source and its launches."""

from __future__ import annotations

from dataclasses import replace

from ragtune.runtime.executors.gpu.device import ITEM_BYTES
from ragtune.runtime.executors.gpu.plan import PRELUDE, Extent, GpuImage, Launch, LaunchPlan
from tuner.backends.gpu.cuda.builder import Code
from tuner.backends.gpu.cuda.contraction import emit_contraction
from tuner.backends.gpu.cuda.loops import emit_loops
from tuner.backends.gpu.cuda.nodes import WARP, Kernel, Plan
from tuner.backends.gpu.cuda.online_softmax import OnlineSoftmax
from tuner.backends.gpu.cuda.pieces import own_pieces
from tuner.backends.gpu.cuda.prelude import PRELUDE_WARPS, emit_prelude
from tuner.backends.gpu.cuda.scattering import emit_merge, emit_places, emit_scatter
from tuner.backends.gpu.nodes import SortedScatter
from tuner.lowering.stages import Contraction, SoftmaxContraction

_HEAD = "import triton\nimport triton.language as tl\n"
_TRITONS_OWN = (("null", "global scratch"), ("null", "profile scratch"))
"""It adds these pointers to every entry point."""
_SCATTERED_A_THREAD = 4
_Written = tuple[Launch, Code]


def generate(plan: Plan) -> GpuImage:
    """It is not compiled yet, so no launch has its shared memory."""
    written = [_prelude(plan)] if plan.has_prelude else []
    for kernel in plan.kernels:
        written += _scatter(plan, kernel, kernel.scatter) if kernel.scatter else [_kernel(plan, kernel)]
    functions, launches = [], []
    for launch, code in written:
        text, arguments = code.function(launch.kernel)
        functions.append(text)
        launches.append(replace(launch, arguments=(*arguments, *_TRITONS_OWN)))
    scratch = sorted({name for launch in launches for role, name in launch.arguments if role == "scratch"})
    launch_plan = LaunchPlan(
        launches=tuple(launches),
        scratch={name: _words(plan, name) for name in scratch},
        tables=1 + len(plan.tables),
        batch_wide=tuple(name for name in scratch if plan.symbols.tensors[name].batch_wide),
        entries=plan.entries,
    )
    return GpuImage("\n\n".join([_HEAD, *functions]), launch_plan)


def _words(plan: Plan, name: str) -> tuple[Extent, ...]:
    shape, size = plan.extents(dim.name for dim in plan.storage.dims(name)), ITEM_BYTES[plan.storage.dtype(name)]
    if shape and isinstance(shape[-1], int):
        return (*shape[:-1], -(-shape[-1] * size // 4))
    return (*shape, -(-size // 4))


def _prelude(plan: Plan) -> _Written:
    code = Code()
    emit_prelude(code, plan)
    return Launch(PRELUDE, PRELUDE_WARPS * WARP, 0, (), (), by_segment=False), code


def _kernel(plan: Plan, kernel: Kernel) -> _Written:
    code, stage = Code(), kernel.group.stages[0]
    with own_pieces(code, plan, kernel) as piece:
        if isinstance(stage, Contraction):
            emit_contraction(piece, kernel)
        elif isinstance(stage, SoftmaxContraction):
            OnlineSoftmax(piece, kernel).emit()
        else:
            others = {name for other in plan.kernels if other is not kernel for name in other.group.sources}
            emit_loops(piece, kernel, others)
    chunks = tuple(zip(plan.extents(kernel.chunks), kernel.chunks.values(), strict=True))
    launch = Launch(kernel.name, kernel.threads, 0, (), chunks, by_segment=not kernel.group.over_tokens)
    return replace(launch, spaced=kernel.spaced, resident=kernel.resident, packs=kernel.packs), code


def _scatter(plan: Plan, kernel: Kernel, node: SortedScatter) -> list[_Written]:
    def launch(suffix: str, share: int, chunks: tuple[tuple[Extent, int], ...] = ()) -> Launch:
        return Launch(kernel.name + suffix, kernel.threads, 0, (), chunks, False, (node.stage.target.name, share))

    places, merge, scatter = Code(), Code(), Code()
    rows = max(kernel.threads * min(_SCATTERED_A_THREAD, node.width) // node.width, 1)
    emit_places(places, plan, node, kernel.threads)
    emit_merge(merge, node, kernel.threads)
    emit_scatter(scatter, plan, node, rows)
    widths = [width for _, width in node.lane_widths]
    return [
        (launch("_places", kernel.threads), places),
        (launch("_merge", kernel.threads), merge),
        (launch("", rows, tuple(zip(plan.extents(node.lanes), widths, strict=True))), scatter),
    ]
