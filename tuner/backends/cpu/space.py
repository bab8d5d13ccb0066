"""The CPU's knobs. An operator gets those that its loop nest has a use for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner import portfolio
from tuner.backends.blocks import choices_up_to
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.loop_tiling import vector_index
from tuner.backends.cpu.microkernels import micro_kernels
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.product_tiling import is_weights
from tuner.backends.cpu.schedule import NestSchedule, nest_of
from tuner.backends.cpu.slots import BALANCES
from tuner.backends.cpu.tiling import plan_of
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.space import Knob, KnobValue, Schedule, Space

_FLAG = (False, True)
_SWAPPABLE = {
    "tile_rows", "tile_vectors", "tail_step", "unroll", "pack_rows", "prefetch", "value_rows", "value_vectors",
    "key_block", "pack_values", "loop_vectors", "loop_tail", "lookahead",
}  # fmt: skip
"""Knobs that act within a piece of work, and leave the pieces themselves as they are."""
_TILE_ROWS = (2, 3, 4, 5, 6, 8, 12)
_BEST_TILE = {"avx512": (6, 4), "avx2": (6, 2), "sse2": (4, 2), "neon": (6, 4)}


def space_of(operator: Operator, target: Target, threads: int) -> Space:
    plan = plan_of(operator, Schedule({}), target)
    knobs = [*_tile_knobs(plan, threads), *_loop_knobs(plan), *_nest_knobs(operator, plan)]
    if threads > 1:
        knobs += [
            Knob("balance", BALANCES, "equal_cost", "how tasks go to threads"),
            Knob("tasks_per_thread", (2, 4, 8, 16, 32, 64), 16, "how finely the work is cut"),
        ]
    knobs = [knob for knob in knobs if len(knob.choices) > 1]
    # Packed weights are laid out for one tile width.
    fixed = {"tile_vectors"} if any(isinstance(stage, Contraction) for stage in plan.nest.stages) else set()
    swappable = tuple(knob.name for knob in knobs if knob.name in _SWAPPABLE - fixed)
    return Space(
        tuple(knobs),
        lambda schedule: _objection(schedule, plan.isa),
        swappable,
        lambda schedule: plan_of(operator, schedule, target),
    )


def _objection(schedule: Schedule, isa: Isa) -> str | None:
    long = portfolio.long_side(schedule)
    if len(long) == len(schedule):
        return _tile_objection(schedule, isa)
    if not portfolio.is_portfolio(schedule):
        return f"{portfolio.PREFIX}KNOB needs {portfolio.THRESHOLD}, the length below which it applies"
    return _tile_objection(long, isa) or _tile_objection(portfolio.short_side(schedule), isa)


def _tile_objection(schedule: Mapping[str, KnobValue], isa: Isa) -> str | None:
    for name in ("tile", "value"):
        if f"{name}_rows" not in schedule:
            continue
        rows, vectors = int(schedule[f"{name}_rows"]), int(schedule[f"{name}_vectors"])
        needed = (rows + 1) * vectors + 1
        if needed > isa.registers:
            return f"{name}_rows={rows} by {name}_vectors={vectors} needs {needed} registers of {isa.registers}"
        if rows * vectors < 4:
            return f"{name}_rows={rows} by {name}_vectors={vectors} has too few sums to hide their latency"
    return None


def _sized(name: str, choices: Sequence[int], wanted: float, text: str) -> Knob:
    return Knob(name, tuple(choices), min(choices, key=lambda choice: abs(math.log(choice / wanted))), text)


def _tile_knobs(plan: Plan, threads: int) -> Iterator[Knob]:
    products = [stage for stage in plan.nest.stages if isinstance(stage, Contraction)]
    softmaxes = [stage for stage in plan.nest.stages if isinstance(stage, SoftmaxContraction)]
    if not products and not softmaxes:
        return
    isa, (rows, vectors) = plan.isa, _BEST_TILE[plan.isa.name]
    # A panel of queries computes every score beside its own rows, so under a condition a narrow one wastes less.
    narrow = isa.name == "avx512" and any(stage.condition for stage in softmaxes)

    def largest(indices: Sequence[str]) -> float:
        return max(plan.dims[index].size or math.inf for index in indices)

    columns = largest([stage.columns.index for stage in products] + [stage.queries.index for stage in softmaxes])
    fitting = math.ceil(min(columns / isa.lanes, 2 if narrow else vectors))
    kernels = micro_kernels(plan.program.precision, plan.target)
    tile_rows = list(kernels.values())[-1].tile_rows or (8 if narrow else rows)
    yield Knob("tile_rows", _TILE_ROWS, tile_rows, "rows of the register tile (keys, before a softmax)")
    yield Knob("tile_vectors", (1, 2, 3, 4), fitting, "vectors in a row of the register tile")
    yield Knob("tail_step", (1, 2, 4), 2 if softmaxes else 1, "a short last tile has code for multiples of this")
    yield Knob(
        "unroll", (1, 2, 4), 4 if isa.name == "neon" else 1, "steps of the reduction in one turn of the tile's loop"
    )
    # Columns that are not weights are packed again for each block of rows.
    repacks = any(not is_weights(plan.symbols, stage.columns) for stage in products)
    row_blocks = (48, 96, 192, 384, 768, *([1536] if plan.program.one_matrix and threads <= 2 else []))
    yield Knob(
        "row_block",
        row_blocks,
        row_blocks[-1] if repacks and len(plan.nest.stages) == 1 else 192,
        "rows in a piece of work",
    )
    yield Knob("pack_rows", _FLAG, False, "copy the broadcast side, which lets a short tile be padded")
    yield Knob("prefetch", _FLAG, True, "fetch what comes next while a tile computes")
    choices = tuple(kernels)
    yield Knob("arithmetic", choices, choices[-1], "the instructions that multiply")
    if products:
        depth = largest([stage.rows.depth for stage in products])
        panels = choices_up_to((1, 2, 4, 8, 16, 32), columns / isa.lanes)
        block = min(depth, 512)
        wanted = plan.target.l2_bytes / (1 if repacks else 2) / (4 * block * fitting * isa.lanes)
        # One matrix fills its blocks, whose partial sums then share the cache, and has to give every thread work.
        wanted /= 4 * threads if plan.program.one_matrix else 1
        yield _sized("column_panels", panels, wanted, "tile widths in a piece of work")
        blocks = choices_up_to((64, 128, 256, 512, 1024, 2048), depth)
        yield _sized("depth_block", blocks, 512, "words of the reduction that are summed at one go")
        yield Knob("stationary", ("rows", "columns"), "rows", "the side that stays in cache while the other streams")
    if softmaxes:
        width = math.ceil(largest([stage.values.index for stage in softmaxes]) / isa.lanes)
        yield Knob("value_rows", _TILE_ROWS, rows, "queries in the tile after a softmax")
        yield Knob("value_vectors", (1, 2, 3, 4), min(vectors, width), "vectors in a row of that tile")
        yield Knob("key_block", (48, 96, 192, 384), 96, "keys whose scores are held at once")
        yield Knob("pack_values", _FLAG, True, "copy a block's values side by side")


def _loop_knobs(plan: Plan) -> Iterator[Knob]:
    loops = [stage for stage in plan.nest.stages if isinstance(stage, Loops)]
    if not loops:
        return
    widest = (1, 2, 4, 8, 16, 24) if plan.isa.registers == 32 else (1, 2, 4, 8, 12)
    # A sum down the rows goes through memory once for each part of a row, so it wants rows whole.
    sums_rows = all(
        stage.reduction and vector_index(plan.nest, stage, plan.isa.lanes) in stage.target.dims for stage in loops
    )
    yield Knob(
        "loop_vectors",
        widest,
        widest[-1] if sums_rows and len(plan.nest.stages) == 1 else 4,
        "vectors in one turn of a plain loop",
    )
    yield Knob(
        "loop_rows",
        (1, 4, 16, 64),
        4 if len(loops) == len(plan.nest.stages) > 1 else 16,
        "rows in a piece of plain loops",
    )
    yield Knob("loop_tail", ("split", "pad"), "split", "full vectors and a tail, or one loop padded under a mask")
    gathers = any(tensor.index_into for tensor in plan.program.inputs)
    if any(plan.dims[index].ragged for stage in loops for index in stage.reduced):
        yield Knob(
            "lookahead", (0, 4, 8, 16, 32, 64, 128), 64 if gathers else 0, "rows ahead that a ragged reduction fetches"
        )


def _nest_knobs(operator: Operator, plan: Plan) -> Iterator[Knob]:
    nest, program = plan.nest, plan.program
    if any(group.over_tokens for group in nest.groups):
        yield Knob("fuse_tokens", _FLAG, True, "one loop over all tokens, padded once, instead of one a segment")
    if len(nest.stages) > 1:
        yield Knob("fuse_stages", ("none", "rows", "segment"), "rows", "how far producers and consumers share a loop")
        yield Knob("side_by_side", _FLAG, True, "launch independent stages together")
        yield Knob("storage_multiple", (1, 4, 16), 16, "rows of an intermediate are padded to a multiple of this")
    if nest_of(operator, NestSchedule(fuse_epilogue=False)).stages != nest.stages:
        yield Knob("fuse_epilogue", _FLAG, True, "apply what follows a reduction as its result leaves the registers")
    if nest_of(operator, NestSchedule(transpose=True)).stages != nest.stages:
        yield Knob("transpose", _FLAG, False, "swap the rows and columns of products that are not the result")
    if any(program.layout(tensor) == "flat" for tensor in program.arguments):
        yield Knob("prelude", _FLAG, True, "find where segments start once a batch, not in every task")
