"""Ranks, scatters and sorts in the tile IR."""

from __future__ import annotations

import math

from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.lanes import rank_index
from tuner.backends.cpu.loop_tiling import vectors_along
from tuner.backends.cpu.nodes import RankLoop, ScatterLoop, SortKeys, VectorLoop, Vectors
from tuner.backends.cpu.schedule import LoopsSchedule
from tuner.lowering.nest import Nest
from tuner.lowering.stages import Scattering, Selection, Sort
from tuner.lowering.tiles import Loop, Node, nested
from tuner.ops.ir import Index, free_indices

_NARROWEST_SHARED = 16
"""Each thread reads every index, which costs as much as adding a narrower row."""
_REGISTERS_FOR_A_RANK = 4
"""Its keys and its places, and as many to work in."""


def tile_irregular(
    nest: Nest, isa: Isa, stage: Selection | Scattering | Sort, schedule: LoopsSchedule, chunks: dict[str, int]
) -> tuple[Node, ...]:
    if isinstance(stage, Sort):
        return (SortKeys(stage.route),)
    if isinstance(stage, Scattering):
        return (_scatter(nest, isa, stage, schedule),)
    index = rank_index(nest, stage, isa, schedule.lanes)
    body: Node = RankLoop(stage, isa.lanes if index == stage.rank.index else 0)
    if index != stage.rank.index:
        body = VectorLoop(_results_in_lanes(nest, isa, stage, index, chunks.get(index)), body=(body,))
    return nested([Loop(name) for name in stage.indices[:-1] if name != index], body)


def _results_in_lanes(nest: Nest, isa: Isa, stage: Selection, index: str, chunk: int | None) -> Vectors:
    """A pass over the terms takes as much of a fixed row as the registers allow, so that it reads memory in order."""
    dims, rank = nest.symbols.dims, stage.rank.rank
    count = isa.registers // (_REGISTERS_FOR_A_RANK * ((rank and dims[rank].size) or 1))
    if count < 2 or (dims[index].size or 0) < 2 * isa.lanes:
        return Vectors(index, (isa.lanes,), isa.lanes, "pad", isa.lanes)
    return vectors_along(isa, dims[index], chunk, count, "split", False)


def _scatter(nest: Nest, isa: Isa, stage: Scattering, schedule: LoopsSchedule) -> ScatterLoop:
    dims, subscripts, vectors = nest.symbols.dims, stage.scatter.subscripts, None
    match subscripts:
        case (*others, Index(name=index)) if index in dims and not any(index in free_indices(each) for each in others):
            if len(others) not in nest.symbols.unproven(stage.element) and dims[index].size != 1:
                vectors = vectors_along(isa, dims[index], None, schedule.loop_vectors, schedule.loop_tail, False)
    row = math.prod(dims[name].size or _NARROWEST_SHARED for name in stage.target.dims[1:])
    shared = stage.target.batch_wide and row >= _NARROWEST_SHARED and schedule.share_scatter
    by_rows = (
        bool(stage.indices) and dims[stage.indices[0]].ragged and not (vectors and vectors.index == stage.indices[0])
    )
    return ScatterLoop(stage, vectors, schedule.lookahead if by_rows else 0, shared)
