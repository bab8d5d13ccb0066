"""From a schedule to a plan: each group of the loop nest becomes a kernel, and each stage is tiled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.backends.blocks import power_of_two_within, round_up
from tuner.backends.gpu.nest import NestSchedule, groups_of
from tuner.backends.gpu.nodes import SortedScatter
from tuner.backends.gpu.opencl.nodes import BlockDot, BlockSoftmax, Kernel, Plan, Ranking, SharedLoad, Team, TileShape
from tuner.backends.gpu.opencl.schedule import (
    ContractionSchedule,
    LoopsSchedule,
    ProductSchedule,
    SoftmaxSchedule,
    StageSchedules,
    stage_schedules,
)
from tuner.backends.gpu.storage import DeviceStorage
from tuner.backends.knobs import read_knobs
from tuner.lowering.definitions import Symbols
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, Operand, Scattering, Selection, SoftmaxContraction, Stage
from tuner.lowering.tiles import Loop, Node, Reduction, Store, TiledStage, find, weights_of
from tuner.ops.ir import is_integer

_USUAL_LENGTH = 64
_DEPTH_STEP = 4
_MOST_WORDS_AHEAD = 32
_MOST_HEAP_WORDS = 4096
"""Of shared memory: half of what every device has."""
_MOST_HEAPS_IN_MEMORY = 8
"""For one row. Each is about as large as the row's result."""
Kind = TypeVar("Kind", bound=ProductSchedule)


def plan_of(operator: Operator, knobs: Mapping[str, Any], target: Target) -> Plan:
    symbols, groups = groups_of(operator, read_knobs(NestSchedule, knobs))
    return lower(symbols, groups, stage_schedules(groups, knobs), target, knobs.get("longest_first", True))


def lower(
    symbols: Symbols, groups: Sequence[Group], schedules: StageSchedules, target: Target, longest_first: bool
) -> Plan:
    storage = DeviceStorage(symbols)
    kernels = [_kernel(f"kernel{n}", group, schedules, storage) for n, group in enumerate(groups, 1)]
    by_segment = symbols.program.segments != 1 and not all(each.group.over_tokens or each.scatter for each in kernels)
    return Plan(tuple(kernels), longest_first and by_segment, storage, target)


def _kernel(name: str, group: Group, schedules: StageSchedules, storage: DeviceStorage) -> Kernel:
    stage = group.stages[0]
    match stage, schedules[stage.target.name]:
        case Contraction(), ContractionSchedule() as contraction:
            body, threads = _ProductTiler(storage, contraction).contraction(stage), contraction.threads
        case SoftmaxContraction(), SoftmaxSchedule() as softmax:
            body, threads = _ProductTiler(storage, softmax).softmax(stage), softmax.threads
        case Scattering(), LoopsSchedule() as loops:
            tiled = TiledStage(stage, body=(_scatter(stage, loops, storage),))
            return Kernel(group, (), name, loops.loop_threads, body=(tiled,))
        case _:
            return _loops_kernel(name, group, schedules, storage)
    last = find(body, BlockDot)[-1]
    rows, columns = last.rows.index, last.columns.index
    outer = [(index, 1) for index in stage.target.dims if index not in (rows, columns)]
    sizes = ((rows, last.tile.rows), *outer, (columns, last.tile.columns))
    tiled = TiledStage(stage, body=(*body, Store(stage.target, stage.value)))
    return Kernel(group, sizes, name, threads, body=(tiled,))


class _ProductTiler(Generic[Kind]):
    """Tiles one stage, and hands out its block's shared memory."""

    def __init__(self, storage: DeviceStorage, schedule: Kind) -> None:
        self.storage, self.schedule = storage, schedule

    def contraction(self: _ProductTiler[ContractionSchedule], stage: Contraction) -> tuple[Node, ...]:
        s = self.schedule
        depth = self._fitted(s.depth_block, stage.rows.depth, _DEPTH_STEP)
        rows = self._load(stage.rows, s.block_rows, depth, 0)
        columns = self._load(stage.columns, s.block_columns, depth, rows.end)
        dot = self._dot(stage.rows, columns, s.threads_across, "total")
        return (Loop(stage.rows.depth, depth, stage.condition, body=(rows, columns, dot)),)

    def softmax(self: _ProductTiler[SoftmaxSchedule], stage: SoftmaxContraction) -> tuple[Node, ...]:
        s, across = self.schedule, self.schedule.threads_across
        depth = self._fitted(s.head_block, stage.keys.depth, _DEPTH_STEP)
        width = self._fitted(s.value_block, stage.values.index, across)
        holds_queries = s.head_block >= (self.storage.symbols.dims[stage.keys.depth].size or math.inf)

        queries = self._load(stage.queries, s.block_rows, depth, 0, ahead=False)
        keys = self._load(stage.keys, s.block_columns, depth, queries.end, ahead=holds_queries)
        values = self._load(stage.values, width, s.block_columns, keys.end, ahead=holds_queries)
        weights = SharedLoad(weights_of(stage), s.block_rows, s.block_columns, values.end)
        softmax = BlockSoftmax(stage, weights, range(weights.end, weights.end + s.block_rows * across))
        scores = self._dot(stage.queries, keys, across, "dot")
        mixing = self._dot(weights_of(stage), values, across, "total")

        over_keys = Loop(stage.keys.index, s.block_columns, stage.condition)
        if holds_queries:
            return queries, replace(over_keys, body=(values, keys, scores, softmax, mixing))
        over_depth = Loop(stage.keys.depth, depth, body=(queries, keys, scores))
        return (replace(over_keys, body=(values, over_depth, softmax, mixing)),)

    def _fitted(self, block: int, index: str, step: int) -> int:
        return min(block, round_up(self.storage.symbols.dims[index].size or block, step))

    def _dot(self, rows: Operand, columns: SharedLoad, across: int, result: str) -> BlockDot:
        s = self.schedule
        run = 1 if columns.along_depth else math.gcd(columns.count // across, 4)
        tile = TileShape(s.block_rows, columns.count, s.threads // across, across, run)
        return BlockDot(rows, columns.operand, None, result, tile.rows, tile.columns, columns.depth, tile)

    def _load(self, operand: Operand, count: int, depth: int, start: int, ahead: bool = True) -> SharedLoad:
        s, storage = self.schedule, self.storage
        along_depth = storage.runs_along(operand.depth, operand.term) >= storage.runs_along(operand.index, operand.term)
        inner = operand.depth if along_depth else operand.index
        width = storage.width(inner, s.vector_bytes // 4)
        load = SharedLoad(operand, count, depth, start, along_depth, width)
        words = sum(width // storage.lanes_a_word(r.tensor) for r in storage.vector_reads(inner, width, operand.term))
        held = load.turns(s.threads) * words
        return replace(load, held_words=held) if ahead and s.prefetch and held <= _MOST_WORDS_AHEAD else load


def _loops_kernel(name: str, group: Group, schedules: StageSchedules, storage: DeviceStorage) -> Kernel:
    stages: list[tuple[Loops | Selection, LoopsSchedule]] = []
    for stage in group.stages:
        schedule = schedules[stage.target.name]
        if not isinstance(stage, Loops | Selection) or not isinstance(schedule, LoopsSchedule):
            raise TypeError(f"the schedule of {stage.target.name} is for another kind of stage")
        stages.append((stage, schedule))
    chunks = _loop_chunks(group, stages, storage)
    body = tuple(TiledStage(stage, body=(_team(stage, schedule, chunks, storage),)) for stage, schedule in stages)
    threads = max(schedule.loop_threads for _, schedule in stages)
    return Kernel(group, tuple(chunks.items()), name, threads, body=body)


def _team(stage: Loops | Selection, s: LoopsSchedule, chunks: Mapping[str, int], storage: DeviceStorage) -> Team:
    if isinstance(stage, Selection):
        return _ranking(stage, s, storage)
    reduction, dims, store = stage.reduction, storage.dims(stage.target.name), Store(stage.target, stage.value)
    inner = dims[-1].name if dims else None
    lanes = _lanes(stage, s, storage)
    width = storage.width(inner, lanes, chunks.get(inner, lanes)) if inner else 1
    if not reduction:
        return Team(inner, width, 1, body=(store,))
    size = storage.symbols.dims[reduction.index].size
    if inner is None or storage.follows_memory(reduction, inner):
        inner, width, wanted = reduction.index, storage.width(reduction.index, lanes), s.row_team
        steps = size // width if size else wanted
    else:
        wanted, steps = s.column_team, size // 8 if size else s.column_team
    threads = min(wanted, s.loop_threads, power_of_two_within(steps))
    return Team(inner, width, threads, reduction, stage.target.is_integer, body=(Reduction(reduction), store))


def _lanes(stage: Stage, s: LoopsSchedule, storage: DeviceStorage) -> int:
    narrow = any(storage.lanes_a_word(read.tensor) == 2 for read in stage.reads)
    return s.vector_bytes // (2 if narrow else 4)


def _ranking(stage: Selection, s: LoopsSchedule, storage: DeviceStorage) -> Ranking:
    rank, dims = stage.rank, storage.symbols.dims
    rows = [dim.name for dim in storage.dims(stage.target.name) if dim.name != rank.rank]
    along = not rows or storage.follows_memory(rank, rows[-1])
    vector, wanted = (rank.index, s.row_team) if along else (rows[-1], s.column_team)
    ranks, terms = (rank.rank and dims[rank.rank].size) or 1, dims[rank.index].size
    # One thread goes through all the heaps at the end, so each must have seen several times what it holds.
    threads = min(wanted, s.loop_threads, power_of_two_within(terms / ranks / 8) if terms else wanted)
    team = Ranking(vector, 1, threads, rank, is_integer(rank.term, storage.symbols.tensors), stage=stage, ranks=ranks)
    if team.shared_words(s.loop_threads) <= _MOST_HEAP_WORDS:
        return team
    return replace(team, size=min(threads, _MOST_HEAPS_IN_MEMORY), in_shared=False)


def _scatter(stage: Scattering, s: LoopsSchedule, storage: DeviceStorage) -> SortedScatter:
    lanes = storage.scatter_lanes(stage)
    return SortedScatter(stage, lanes, storage.width(lanes[-1], _lanes(stage, s, storage)) if lanes else 1)


def _loop_chunks(
    group: Group, stages: Sequence[tuple[Loops | Selection, LoopsSchedule]], storage: DeviceStorage
) -> dict[str, int]:
    """Inner indices first, until the stage with the least to do has work for every thread."""

    def room_for(stage: Loops | Selection, schedule: LoopsSchedule) -> float:
        team = _team(stage, schedule, {}, storage)
        whole = [d for d in storage.dims(stage.target.name) if d.name in stage.indices and d.name not in group.splits]
        results = math.prod(dim.size or dim.typical or _USUAL_LENGTH for dim in whole)
        return schedule.loop_threads * schedule.loop_turns / (results * team.size / team.results)

    room = max(room_for(stage, schedule) for stage, schedule in stages)
    chunks: dict[str, int] = {}
    for dim in reversed(storage.dims(group.stages[-1].target.name)):
        if dim.name in group.splits:
            chunks[dim.name] = min(power_of_two_within(room), dim.size or 1 << 30)
            room /= chunks[dim.name]
    return dict(reversed(chunks.items()))
