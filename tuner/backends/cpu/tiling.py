"""From a schedule to a plan: each group of the loop nest is cut into pieces, and each stage is tiled."""

from __future__ import annotations

import math
from dataclasses import replace

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner import portfolio
from tuner.backends.cpu.irregular_tiling import tile_irregular
from tuner.backends.cpu.isa import Isa, isa_of
from tuner.backends.cpu.lanes import narrow_rows, rank_index, vector_index
from tuner.backends.cpu.loop_tiling import VECTOR_PIECE, tile_loops
from tuner.backends.cpu.plan import Plan, Variant
from tuner.backends.cpu.product_tiling import ProductTiler
from tuner.backends.cpu.schedule import (
    ContractionSchedule,
    DriverSchedule,
    LoopsSchedule,
    SoftmaxSchedule,
    StageSchedules,
    stage_schedules,
)
from tuner.backends.cpu.tiny_segments import segments_in_lanes
from tuner.backends.cpu.variants import choices_of
from tuner.backends.knobs import read_knobs
from tuner.lowering.guards import Guard
from tuner.lowering.nest import Group, Nest
from tuner.lowering.stages import Contraction, Loops, Scan, Scattering, Selection, SoftmaxContraction, Sort, Stage
from tuner.lowering.tiles import ByLength, Launch, Node, Pieces, TiledStage
from tuner.space import Schedule

_WINDOWS = 4


def plan_of(operator: Operator, schedule: Schedule, target: Target) -> Plan:
    variants = []
    for choice in choices_of(operator, schedule):
        nest, short = choice.nest, None
        if choice.short_knobs is not None:
            short = int(schedule[portfolio.THRESHOLD]), stage_schedules(nest, choice.short_knobs)
        multiple = int(schedule.get("storage_multiple", 1))
        variant = lower(nest, stage_schedules(nest, choice.knobs), target, multiple, choice.guard, short)
        variants.append(replace(variant, is_short=choice.is_short))
    return Plan(tuple(variants), read_knobs(DriverSchedule, schedule), target)


def lower(
    nest: Nest,
    stages: StageSchedules,
    target: Target,
    storage_multiple: int = 1,
    guard: Guard = (),
    short: tuple[int, StageSchedules] | None = None,
) -> Variant:
    """`short` is a portfolio's threshold, and the schedules for lengths below it. Both sides have the same pieces."""
    isa, products = isa_of(target), ProductTiler(nest, target)

    def tile(stage: Stage, schedules: StageSchedules, chunks: dict[str, int]) -> Node:
        match stage, schedules[stage.target.name]:
            case Contraction(), ContractionSchedule() as contraction:
                return TiledStage(stage, body=products.contraction(stage, contraction))
            case SoftmaxContraction(), SoftmaxSchedule() as softmax:
                return TiledStage(stage, body=products.softmax(stage, softmax))
            case Loops(), LoopsSchedule() as loops:
                return TiledStage(stage, body=tile_loops(nest, isa, stage, loops, chunks))
            case Selection() | Scattering() | Sort(), LoopsSchedule() as loops:
                return TiledStage(stage, body=tile_irregular(nest, isa, stage, loops, chunks))
        raise TypeError(f"the schedule of {stage.target.name} is for another kind of stage")

    def pieces(group: Group) -> Pieces:
        chunks, index = _chunks(nest, group, stages, isa), _length_index(nest, group)
        body = tuple(tile(stage, stages, chunks) for stage in group.stages)
        if short and index:
            other = tuple(tile(stage, short[1], chunks) for stage in group.stages)
            body = ByLength(index, short[0], True, body=other), ByLength(index, short[0], False, body=body)
        own = stages[group.stages[0].target.name]
        rows = own.tiny_rows if isinstance(own, LoopsSchedule) else 0
        if all(not each.low and rows < (each.high or math.inf) for each in guard):
            body = (*filter(None, [segments_in_lanes(nest, group, isa, rows)]), *body)
        route = nest.route_of(group)
        return Pieces(group, tuple(chunks.items()), key=route.group if route else None, body=body)

    launches = (Launch(number, body=tuple(map(pieces, groups))) for number, groups in enumerate(nest.launches, 1))
    intermediates = [stage.target for stage in nest.stages if not nest.symbols.is_argument(stage.target.name)]
    if not any(len(tensor.dims) > 1 for tensor in intermediates):
        storage_multiple = 1  # There are no rows to pad.
    return Variant(tuple(launches), guard, storage_multiple, nest, isa)


def _length_index(nest: Nest, group: Group) -> str | None:
    """The index whose extent a portfolio goes by. Over all tokens, that is the size of the batch."""
    indices = (name for stage in group.stages for name in stage.indices if not group.scattering)
    return next(
        (name for name in indices if nest.symbols.dims[name].ragged and not nest.symbols.dims[name].block), None
    )


def _chunks(nest: Nest, group: Group, schedules: StageSchedules, isa: Isa) -> dict[str, int]:
    """The size of a piece along each index that the group is cut by, slowest first."""
    rows: dict[str, int] = {}
    columns: dict[str, int] = {}
    vectors, loop_rows, columns_first = set[str | None](), 1, False
    for stage in group.stages:
        match stage, schedules[stage.target.name]:
            case Contraction(), ContractionSchedule() as contraction:
                rows[stage.rows.index] = contraction.row_block
                # A piece starts at a panel of every stage's packed weights.
                block = contraction.column_panels * contraction.tile_vectors * isa.lanes
                columns[stage.columns.index] = math.lcm(block, columns.get(stage.columns.index, 1))
                columns_first |= contraction.stationary == "columns"
            case SoftmaxContraction(), SoftmaxSchedule() as softmax:
                rows[stage.queries.index] = softmax.row_block
            case Selection(), LoopsSchedule() as loops:
                vectors.add(rank_index(nest, stage, isa, loops.lanes))
                loop_rows = max(loop_rows, loops.loop_rows)
            case Loops(), LoopsSchedule() as loops:
                vectors.add(vector_index(nest, stage, isa, loops.lanes))
                loop_rows = max(loop_rows, loops.loop_rows)
                if loops.narrow_rows and (narrow := narrow_rows(nest, stage, isa)):
                    vectors.update(narrow)
                if isinstance(stage.reduction, Scan) and stage.reduction.window.width:
                    # A piece starts by reading a window's worth of the rows before it.
                    loop_rows = max(loop_rows, _WINDOWS * stage.reduction.window.width)
    if not rows:
        dims = nest.symbols.dims
        splits = sorted((n for n in group.splits if dims[n].size != 1), key=lambda n: not dims[n].ragged)
        if splits and dims[splits[0]].counts_blocks:
            return {splits[0]: 1}
        return {name: loop_rows * (VECTOR_PIECE if name in vectors else 1) for name in splits[:1]}
    slowest, sizes = columns if columns_first else rows, rows | columns
    return {name: sizes.get(name, 1) for name in sorted(group.splits, key=lambda name: name not in slowest)}
