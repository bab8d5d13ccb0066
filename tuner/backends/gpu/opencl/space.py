"""OpenCL's knobs. An operator gets those that its kernels have a use for."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends.blocks import sized_knob
from tuner.backends.gpu.nest import nest_knobs
from tuner.backends.gpu.opencl.nodes import BlockDot, Plan, Team
from tuner.backends.gpu.opencl.tiling import plan_of
from tuner.backends.gpu.products import Products
from tuner.lowering.stages import Loops, Selection
from tuner.lowering.tiles import find
from tuner.space import Knob, Schedule, Space

MOST_REGISTERS = 255
_FLAG = (False, True)
_BLOCKS = (16, 32, 64, 128)
_FEWEST_SUMS = 4
_FITTED = ("threads", "threads_across", "block_rows", "block_columns", "depth_block", "head_block", "value_block")
"""What the default gives up, step by step, on a device that is too small for it."""


@functools.lru_cache(maxsize=64)
def space_of(operator: Operator, target: Target) -> Space:
    plan = plan_of(operator, {}, target)
    knobs = [*_tile_knobs(plan), *_loop_knobs(plan), *_nest_knobs(operator, plan)]

    def objection(schedule: Schedule) -> str | None:
        return _objection(plan_of(operator, schedule, target))

    default = Space(tuple(knobs), objection).default
    changes = [[(knob.name, size) for size in knob.choices] for knob in knobs if knob.name in _FITTED]

    def distance(change: Sequence[tuple[str, int | str]]) -> float:
        return sum(math.log2(int(size) / int(default[name])) ** 2 for name, size in change)

    nearest = (default.changed(dict(change)) for change in sorted(itertools.product(*changes), key=distance))
    fitted = next((schedule for schedule in nearest if not objection(schedule)), None)
    if fitted is None:
        raise InputError(f"no schedule of this operator fits {target.device_class}: {objection(default)}")
    knobs = [dataclasses.replace(knob, default=fitted[knob.name]) for knob in knobs]
    return Space(tuple(knobs), objection, code_key=lambda schedule: plan_of(operator, schedule, target))


def _objection(plan: Plan) -> str | None:
    target = plan.target
    for kernel in plan.kernels:
        tiles = [dot.tile for dot in find(kernel.body, BlockDot)]
        for tile in tiles:
            if not tile.is_even:
                return f"{tile.down} by {tile.across} threads cannot share a tile of {tile.rows} by {tile.columns}"
        if tiles and tiles[0].sums < _FEWEST_SUMS:
            return f"{kernel.threads} threads have too little to do in a tile of {tiles[0].rows} by {tiles[0].columns}"
    for kernel in plan.kernels:
        if kernel.threads > target.block_threads:
            return f"a block needs {kernel.threads} threads, and the device allows {target.block_threads}"
        if 4 * kernel.shared_words > target.shared_bytes:
            return f"a block needs {4 * kernel.shared_words:,} bytes of shared memory, of {target.shared_bytes:,}"
        if kernel.registers > MOST_REGISTERS:
            return f"a thread needs about {kernel.registers} registers, of {MOST_REGISTERS}"
    return None


def _tile_knobs(plan: Plan) -> Iterator[Knob]:
    products = Products(plan.stages, plan.symbols)
    if not products.plain and not products.softmaxes:
        return
    across, columns = (8, 32) if products.softmaxes else (16, 64)
    yield Knob("threads", (32, 64, 128, 256), 128, "threads in a block that multiplies")
    yield Knob("threads_across", (4, 8, 16), across, "how many of them share a row of the block's tile")
    yield sized_knob("block_rows", _BLOCKS, products.rows, 64, "rows of the block's tile (queries, before a softmax)")
    yield sized_knob("block_columns", _BLOCKS, products.columns, columns, "its columns (keys, before a softmax)")
    if products.plain:
        yield sized_knob("depth_block", (16, 32, 64), products.depth, 16, "steps of a sum in shared memory at once")
    if products.softmaxes:
        meaning = "steps of a score's sum in shared memory at once"
        yield sized_knob("head_block", (*_BLOCKS, 256), products.head, 128, meaning)
        yield sized_knob("value_block", _BLOCKS, products.values, 128, "columns of the values that one block mixes")
    yield Knob("prefetch", _FLAG, True, "load the next panels into registers while these are multiplied")


def _loop_knobs(plan: Plan) -> Iterator[Knob]:
    loops = find(plan.kernels, Team)
    if not loops and not plan.scatters:
        return
    teams = [team for team in loops if team.reduction]
    yield sized_knob(
        "loop_threads", (32, 64, 128, 256), plan.target.block_threads, 128, "threads in a block of plain loops"
    )
    if loops:
        yield Knob("loop_turns", (1, 2, 4, 8), 1 if teams else 4, "vectors of results for each of those threads")
    if any(team.along_reduction for team in teams):
        yield Knob("row_team", (1, 4, 8, 16, 32, 64, 128), 32, "threads that share a reduction along memory")
    if not all(team.along_reduction for team in teams):
        reductions = [stage for stage in plan.stages if isinstance(stage, Loops | Selection) and stage.reduced]
        few = any(not plan.storage.area(stage.target.name) for stage in reductions)
        yield Knob("column_team", (1, 2, 4, 8, 16, 32), 8 if few else 1, "threads that share one across memory")


def _nest_knobs(operator: Operator, plan: Plan) -> Iterator[Knob]:
    yield Knob("vector_bytes", (4, 8, 16), 16, "the widest load")
    yield from nest_knobs(operator)
    if plan.symbols.program.segments != 1:
        yield Knob("longest_first", _FLAG, True, "the first blocks take the longest segments")
