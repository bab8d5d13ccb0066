"""From a schedule to a plan: each group of the loop nest is cut into pieces, and each stage is tiled."""

from __future__ import annotations

import math
from dataclasses import replace

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner import portfolio
from tuner.backends.cpu.isa import isa_of
from tuner.backends.cpu.loop_tiling import VECTOR_PIECE, tile_loops, vector_index
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.product_tiling import ProductTiler
from tuner.backends.cpu.schedule import (
    ContractionSchedule,
    DriverSchedule,
    LoopsSchedule,
    NestSchedule,
    SoftmaxSchedule,
    StageSchedules,
    nest_of,
    stage_schedules,
)
from tuner.backends.knobs import read_knobs
from tuner.lowering.nest import Group, Nest
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction, Stage
from tuner.lowering.tiles import ByLength, Launch, Node, Pieces, TiledStage
from tuner.space import Schedule


def plan_of(operator: Operator, schedule: Schedule, target: Target) -> Plan:
    knobs = portfolio.long_side(schedule)
    nest = nest_of(operator, read_knobs(NestSchedule, knobs))
    short = None
    if portfolio.is_portfolio(schedule):
        short = int(schedule[portfolio.THRESHOLD]), stage_schedules(nest, portfolio.short_side(schedule))
    return lower(nest, stage_schedules(nest, knobs), read_knobs(DriverSchedule, knobs), target, short)


def lower(
    nest: Nest,
    stages: StageSchedules,
    driver: DriverSchedule,
    target: Target,
    short: tuple[int, StageSchedules] | None = None,
) -> Plan:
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
        raise TypeError(f"the schedule of {stage.target.name} is for another kind of stage")

    def pieces(group: Group) -> Pieces:
        chunks, index = _chunks(nest, group, stages, isa.lanes), _length_index(nest, group)
        body = tuple(tile(stage, stages, chunks) for stage in group.stages)
        if short and index:
            other = tuple(tile(stage, short[1], chunks) for stage in group.stages)
            body = ByLength(index, short[0], True, body=other), ByLength(index, short[0], False, body=body)
        return Pieces(group, tuple(chunks.items()), body=body)

    launches = (Launch(number, body=tuple(map(pieces, groups))) for number, groups in enumerate(nest.launches, 1))
    intermediates = [stage.target for stage in nest.stages if not nest.symbols.is_argument(stage.target.name)]
    if not any(len(tensor.dims) > 1 for tensor in intermediates):
        driver = replace(driver, storage_multiple=1)  # There are no rows to pad.
    return Plan(tuple(launches), driver, nest, target, isa)


def _length_index(nest: Nest, group: Group) -> str | None:
    """The index whose extent a portfolio goes by. Over all tokens, that is the size of the batch."""
    indices = (name for stage in group.stages for name in (*stage.target.dims, *stage.reduced))
    return next((name for name in indices if nest.symbols.dims[name].ragged), None)


def _chunks(nest: Nest, group: Group, schedules: StageSchedules, lanes: int) -> dict[str, int]:
    """The size of a piece along each index that the group is cut by, slowest first."""
    rows: dict[str, int] = {}
    columns: dict[str, int] = {}
    vectors, loop_rows, columns_first = set(), 1, False
    for stage in group.stages:
        match stage, schedules[stage.target.name]:
            case Contraction(), ContractionSchedule() as contraction:
                rows[stage.rows.index] = contraction.row_block
                # A piece starts at a panel of every stage's packed weights.
                block = contraction.column_panels * contraction.tile_vectors * lanes
                columns[stage.columns.index] = math.lcm(block, columns.get(stage.columns.index, 1))
                columns_first |= contraction.stationary == "columns"
            case SoftmaxContraction(), SoftmaxSchedule() as softmax:
                rows[stage.queries.index] = softmax.row_block
            case Loops(), LoopsSchedule() as loops:
                vectors.add(vector_index(nest, stage, lanes))
                loop_rows = max(loop_rows, loops.loop_rows)
    if not rows:
        dims = nest.symbols.dims
        splits = sorted((n for n in group.splits if dims[n].size != 1), key=lambda n: not dims[n].ragged)
        return {name: loop_rows * (VECTOR_PIECE if name in vectors else 1) for name in splits[:1]}
    slowest, sizes = columns if columns_first else rows, rows | columns
    return {name: sizes.get(name, 1) for name in sorted(group.splits, key=lambda name: name not in slowest)}
