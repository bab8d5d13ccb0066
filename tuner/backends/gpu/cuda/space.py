"""CUDA's knobs. An operator gets those that its kernels have a use for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends.blocks import sized_knob
from tuner.backends.gpu.cuda.arithmetic import (
    FLOAT32,
    INT8,
    TF32,
    Arithmetic,
    Product,
    has_tensor_cores,
    operands_of,
    permitted,
)
from tuner.backends.gpu.cuda.nodes import WARP, Plan, TileDot
from tuner.backends.gpu.cuda.splitting import PartialSoftmax, can_split
from tuner.backends.gpu.cuda.tiling import plan_of
from tuner.backends.gpu.nest import nest_knobs, stages_of
from tuner.backends.gpu.products import Products
from tuner.lowering.algebra import reads
from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import Operand, Stage
from tuner.lowering.tiles import find
from tuner.ops.ir import free_indices
from tuner.space import Knob, Schedule, Space

_FLAG = (False, True)
_BLOCKS = (16, 32, 64, 128, 256)
_MOST_SUMS, _MOST_PLAIN_SUMS, _FEWEST_SUMS = 192, 64, 2
"""For a thread, of its 255 registers. Without tensor cores, operands need many of those too."""
_DEEP_FOR_INT8 = 1024
"""A shallower product gains less from int8 than rounding its rows costs."""
_ALIGNED = 8
_CACHED_WEIGHTS = 1 << 23
_FITTED = ("stages", "depth_block", "block_columns", "block_rows", "head_block", "value_block", "warps")
"""What the default gives up, in turn, where it does not fit."""
_IN_WARPS = {"threads": "warps", "loop_threads": "loop_warps"}
_LEFT_TO_TRITON = ("threads_across", "prefetch", "vector_bytes", "loop_turns", "row_team", "column_team")


@functools.lru_cache(maxsize=64)
def space_of(operator: Operator, target: Target) -> Space:
    symbols, stages = stages_of(operator)

    def plan(schedule: Schedule) -> Plan:
        return plan_of(operator, schedule, target)

    knobs = [*_product_knobs(stages, symbols, target), *_loop_knobs(), *nest_knobs(operator)]
    knobs += _order_knobs(stages, symbols)
    space = Space(tuple(_useful(knobs, operator, target)), lambda each: _objection(plan(each)), code_key=plan)
    default = _fitted(space, target)
    knobs = [dataclasses.replace(knob, default=default[knob.name]) for knob in space.knobs]
    return dataclasses.replace(space, knobs=tuple(knobs), renamed=functools.partial(_renamed, space))


def _renamed(space: Space, given: Mapping[str, object]) -> Mapping[str, object]:
    """Release 0.1.0's schedules counted threads, and said how those shared a block's work."""
    knobs, found = {knob.name: knob for knob in space.knobs}, {}
    for name, value in given.items():
        if name in _IN_WARPS and str(value).isdecimal():
            name, value = _IN_WARPS[name], int(str(value)) // WARP
        elif name in (*_LEFT_TO_TRITON, "longest_first") and name not in knobs:
            continue
        found[name] = value
    return found


def _useful(knobs: Sequence[Knob], operator: Operator, target: Target) -> Iterator[Knob]:
    """Those that change the plan: the default's, or one with the stages that another arithmetic or a split adds."""
    default = {knob.name: knob.default for knob in knobs}
    adding = [{knob.name: knob.choices[-1]} for knob in knobs if knob.name in ("arithmetic", "split")]
    starts = [(start, plan_of(operator, start, target)) for start in (default | change for change in ({}, *adding))]
    for knob in knobs:
        changed = ((start | {knob.name: value}, plan) for start, plan in starts for value in knob.choices)
        if knob.name in _FITTED or any(plan_of(operator, each, target) != plan for each, plan in changed):
            yield knob


def _fitted(space: Space, target: Target) -> Schedule:
    """The legal schedule that is the fewest steps below the default."""
    waiting, knobs = [space.default], [knob for name in _FITTED for knob in space.knobs if knob.name == name]
    for schedule in waiting:
        if not space.objection(schedule):
            return schedule
        for knob in knobs:
            smaller = (size for size in knob.neighbours(schedule[knob.name]) if int(size) < int(schedule[knob.name]))
            waiting += [each for size in smaller if (each := schedule.changed({knob.name: size})) not in waiting]
    raise InputError(f"no schedule of this operator fits {target.device_class}: {space.objection(space.default)}")


def _objection(plan: Plan) -> str | None:
    for kernel in plan.kernels:
        if not (dots := find(kernel.body, TileDot)):
            continue
        last, most = dots[-1], _MOST_PLAIN_SUMS if dots[0].arithmetic == FLOAT32 else _MOST_SUMS
        if kernel.sums > most:
            return f"a thread would hold {kernel.sums:.0f} sums, and has registers for {most}"
        if kernel.sums < _FEWEST_SUMS:
            return f"{kernel.threads // WARP} warps have too little to do in a tile of {last.height} by {last.width}"
        if kernel.shared_bytes > plan.target.shared_bytes:
            return f"a block needs {kernel.shared_bytes:,} bytes of shared memory, of {plan.target.shared_bytes:,}"
        is_cut = last.width < (plan.symbols.dims[last.columns.index].size or 0)
        if is_cut and isinstance(kernel.group.stages[0], PartialSoftmax):
            return "a softmax that is split needs all its values in one block"
    return None


def _product_knobs(stages: Sequence[Stage], symbols: Symbols, target: Target) -> Iterator[Knob]:
    found = Products(stages, symbols)
    products, softmaxes = found.plain, found.softmaxes
    if not products and not softmaxes:
        return
    every: list[Product] = [*products, *softmaxes]
    offered = (permitted(stage, symbols, has_tensor_cores(target)) for stage in every)
    choices = sorted({each for some in offered for each in some}, key=_speed)
    rows, columns, depth, head, width = found.rows, found.columns, found.depth, found.head, found.values
    usual = [each for each in choices if each != INT8 or depth >= _DEEP_FOR_INT8][-1]
    yield Knob("arithmetic", tuple(each.name for each in choices), usual.name, "plain multiply-adds, or tensor cores")

    is_fast = usual != FLOAT32
    is_aligned = all(_has_aligned_rows(each, symbols) for stage in products for each in operands_of(stage))
    is_wide = is_fast and is_aligned
    if softmaxes:
        height, across = ((64, 64) if width <= 128 else (128, 32)) if is_fast else (32, 32)
        warps = 4 if width <= (128 if is_fast else 64) else 8
    else:
        height = across = 128 if is_wide else 64
        warps = 8 if (is_fast or not is_aligned) and min(rows, columns) > 64 else 4
    yield Knob("warps", (1, 2, 4, 8), warps, "warps in a block that multiplies")
    yield Knob("stages", (1, 2, 3, 4, 5), 3 if is_fast and products else 2, "turns whose operands are loaded ahead")
    yield sized_knob("block_rows", _BLOCKS, rows, height, "rows of the block's tile (queries, before a softmax)")
    yield sized_knob("block_columns", _BLOCKS, columns, across, "its columns (keys, before a softmax)")
    if softmaxes:
        yield sized_knob("head_block", _BLOCKS, head, 256 if is_fast else 64, "steps of a score's sum in one turn")
        yield sized_knob("value_block", _BLOCKS, width, 256, "columns of the values that one block mixes")
    if products:
        steps = 128 // usual.item_bytes if is_wide else 32 if is_fast else 16
        yield sized_knob("depth_block", _BLOCKS, depth, steps, "steps of a sum in one turn")
        is_large = columns * depth > _CACHED_WEIGHTS
        yield Knob("group_rows", (1, 4, 8, 16), 8 if is_large else 1, "tiles of rows that share the cached columns")
        is_small = any(symbols.tensors[read.tensor].dtype == "int8" for each in products for read in each.reads)
        yield Knob("pack_weights", _FLAG, not is_small, "convert the weights to the arithmetic's type once")
        yield Knob("pack_rows", _FLAG, False, "compute the rows' operand in a kernel before the product")


def _has_aligned_rows(operand: Operand, symbols: Symbols) -> bool:
    """Otherwise it is loaded an element at a time, each with an address in registers, so its tile must be smaller."""
    tensors = (symbols.tensors[read.tensor] for read in reads(operand.term) if operand.depth in free_indices(read))
    return all((symbols.dims[each.dims[-1]].size or 1) % _ALIGNED == 0 for each in tensors if len(each.dims) > 1)


def _speed(arithmetic: Arithmetic) -> tuple[int, bool, str]:
    """float16 is offered only where it needs no conversion."""
    return -arithmetic.item_bytes, arithmetic == TF32, arithmetic.name


def _loop_knobs() -> Iterator[Knob]:
    yield Knob("loop_warps", (1, 2, 4, 8), 4, "warps in a block of plain loops")
    yield Knob("loop_elements", (2, 4, 8, 16, 32), 16, "elements of their tile for each thread")
    yield Knob("ragged_block", (4, 8, 16, 32, 64, 128, 256), 32, "the most rows of one segment in that tile")
    yield Knob("column_block", (16, 32, 64, 128, 256), 64, "its most columns, where a reduction runs down them")


def _order_knobs(stages: Sequence[Stage], symbols: Symbols) -> Iterator[Knob]:
    if any(can_split(stage, symbols) for stage in stages):
        yield Knob("split", (1, 2, 4, 8, 16, 32), 1, "blocks that share each long reduction")
    yield Knob(
        "persistent", (0, 1, 2, 4), 0, "blocks on each multiprocessor that take the pieces in turn; 0 is one each"
    )
    yield Knob("longest_first", _FLAG, False, "a prelude gives the first blocks the longest segments")
