"""A schedule for the loop nest, and one for each of its stages. space.py describes the knobs.

A knob that a stored schedule lacks keeps the value here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ragtune.operators import Operator
from tuner.backends.knobs import read_knobs
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Fusion, Nest, build_nest
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.ops import program_of


@dataclass(frozen=True)
class NestSchedule:
    """Which stages there are, and which share a loop."""

    fuse_epilogue: bool = True
    transpose: bool = False
    fuse_stages: Fusion = "rows"
    fuse_tokens: bool = True
    side_by_side: bool = True


@dataclass(frozen=True)
class DriverSchedule:
    """How a call lays out its scratch and shares out its work."""

    storage_multiple: int = 1
    prelude: bool = True
    balance: str = "equal_cost"
    tasks_per_thread: int = 16


@dataclass(frozen=True)
class ProductSchedule:
    arithmetic: str = "float32"
    tile_rows: int = 4
    tile_vectors: int = 2
    tail_step: int = 1
    unroll: int = 1
    row_block: int = 96
    pack_rows: bool = False
    prefetch: bool = True


@dataclass(frozen=True)
class ContractionSchedule(ProductSchedule):
    column_panels: int = 4
    depth_block: int = 512
    stationary: str = "rows"


@dataclass(frozen=True)
class SoftmaxSchedule(ProductSchedule):
    value_rows: int = 4
    value_vectors: int = 2
    key_block: int = 96
    pack_values: bool = True


@dataclass(frozen=True)
class LoopsSchedule:
    loop_vectors: int = 4
    loop_rows: int = 16
    loop_tail: str = "split"
    lookahead: int = 0


StageSchedule = ContractionSchedule | SoftmaxSchedule | LoopsSchedule
StageSchedules = Mapping[str, StageSchedule]
"""By the name of the tensor that the stage computes."""
_KINDS: dict[type, type[StageSchedule]] = {
    Contraction: ContractionSchedule,
    SoftmaxContraction: SoftmaxSchedule,
    Loops: LoopsSchedule,
}


def stage_schedules(nest: Nest, knobs: Mapping[str, Any]) -> StageSchedules:
    return {stage.target.name: read_knobs(_KINDS[type(stage)], knobs) for stage in nest.stages}


@functools.lru_cache(maxsize=256)
def nest_of(operator: Operator, schedule: NestSchedule) -> Nest:
    symbols, stages = fuse(program_of(operator), epilogues=schedule.fuse_epilogue, transpose=schedule.transpose)
    fusion, tokens = schedule.fuse_stages, schedule.fuse_tokens
    return build_nest(symbols, stages, fusion, tokens=tokens, side_by_side=schedule.side_by_side)
