"""Tiles for plain loops, ranks and scatters. The indices that run along memory get a tile's room first."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tuner.backends.blocks import power_of_two_over, power_of_two_within
from tuner.backends.gpu.cuda.nodes import WARP, Kernel, Ranking, Tile
from tuner.backends.gpu.nodes import SortedScatter
from tuner.backends.gpu.storage import DeviceStorage
from tuner.lowering.nest import Group
from tuner.lowering.stages import Loops, Scattering, Selection, Stage
from tuner.lowering.tiles import Loop, Node, Reduction, Store, TiledStage
from tuner.ops.ir import Reduce

_MOST_AXES = 3
_WIDE = 64
"""Elements side by side that use the memory well."""


@dataclass(frozen=True)
class LoopsSchedule:
    loop_warps: int = 4
    loop_elements: int = 16
    ragged_block: int = 32
    column_block: int = 64


def loops_kernel(name: str, group: Group, s: LoopsSchedule, storage: DeviceStorage, part: str | None = None) -> Kernel:
    threads, first = s.loop_warps * WARP, group.stages[0]
    if isinstance(first, Scattering):
        lanes = storage.scatter_lanes(first)
        size = (storage.symbols.dims[lanes[-1]].size or _WIDE) if lanes else 1
        scatter = SortedScatter(first, lanes, min(power_of_two_over(size), s.column_block))
        return Kernel(group, (), name, threads, body=(TiledStage(first, body=(scatter,)),))
    tiler, room = _Tiler(group, s, storage), threads * s.loop_elements
    wishes = [tiler.blocks(stage, room, {part: 1} if part else {}) for stage in group.stages]
    cut = (dim.name for dim in storage.dims(group.stages[-1].target.name) if dim.name in group.splits)
    chunks = {index: min(blocks[index] for blocks in wishes) for index in cut}
    body = tuple(TiledStage(stage, body=(tiler.tile(stage, room, chunks),)) for stage in group.stages)
    return Kernel(group, tuple(chunks.items()), name, threads, body=body)


def _reduction_of(stage: Stage) -> Reduce | None:
    return stage.rank if isinstance(stage, Selection) else stage.reduction if isinstance(stage, Loops) else None


class _Tiler:
    def __init__(self, group: Group, schedule: LoopsSchedule, storage: DeviceStorage) -> None:
        self.group, self.schedule, self.storage = group, schedule, storage

    def tile(self, stage: Stage, room: int, chunks: Mapping[str, int]) -> Tile:
        blocks, reduction = self.blocks(stage, room, chunks), _reduction_of(stage)
        loops = tuple(Loop(index, blocks[index]) for index in self._results(stage) if index not in chunks)
        body: tuple[Node, ...] = () if isinstance(stage, Selection) else (Store(stage.target, stage.value),)
        if reduction:
            inner = Ranking(stage) if isinstance(stage, Selection) else Reduction(reduction)
            body = (Loop(reduction.index, blocks[reduction.index], reduction.condition, body=(inner,)), *body)
        return Tile(loops, body=body)

    def _results(self, stage: Stage) -> list[str]:
        return [dim.name for dim in self.storage.dims(stage.target.name) if dim.name in stage.indices]

    def blocks(self, stage: Stage, room: int, settled: Mapping[str, int]) -> dict[str, int]:
        """A size for each of the stage's indices. Of those that do not cut the piece, one result's is a vector."""
        order, reduction = self._results(stage)[::-1], _reduction_of(stage)
        whole = [index for index in order if index not in self.group.splits]
        is_across = bool(reduction and order and not self.storage.follows_memory(reduction, order[0]))
        if reduction:
            order.insert(1 if is_across else 0, reduction.index)
        blocks = dict(settled) | dict.fromkeys(whole[1:], 1)
        for at, index in enumerate(order):
            if index not in blocks:
                most = self._useful(index, is_only=len(order) == 1)
                most = min(most, self.schedule.column_block) if is_across and at == 0 else most
                has_axis = sum(size > 1 for size in blocks.values()) < _MOST_AXES
                blocks[index] = min(most, power_of_two_within(room / math.prod(blocks.values()))) if has_axis else 1
        return blocks

    def _useful(self, index: str, is_only: bool) -> int:
        dim = self.storage.symbols.dims[index]
        if dim.ragged and not self.group.over_tokens:
            return self.schedule.ragged_block * (4 if is_only else 1)
        size = dim.size or dim.typical or 1 << 20
        even = size & -size
        # A row that several stages read is best held whole. One that only cuts the piece may as well be cut evenly.
        is_cut = index in self.group.splits and dim.size and even >= _WIDE
        return even if is_cut else power_of_two_over(size if dim.size else max(size, _WIDE))
