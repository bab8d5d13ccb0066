"""A schedule for each stage. space.py describes the knobs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.backends.knobs import read_knobs
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Loops, Scattering, Selection, SoftmaxContraction


@dataclass(frozen=True)
class ProductSchedule:
    threads: int = 64
    threads_across: int = 4
    block_rows: int = 64
    block_columns: int = 64
    prefetch: bool = True
    vector_bytes: int = 16


@dataclass(frozen=True)
class ContractionSchedule(ProductSchedule):
    depth_block: int = 16


@dataclass(frozen=True)
class SoftmaxSchedule(ProductSchedule):
    head_block: int = 16
    value_block: int = 16


@dataclass(frozen=True)
class LoopsSchedule:
    loop_threads: int = 64
    loop_turns: int = 1
    row_team: int = 32
    column_team: int = 8
    vector_bytes: int = 16


StageSchedule = ContractionSchedule | SoftmaxSchedule | LoopsSchedule
StageSchedules = Mapping[str, StageSchedule]
"""By the name of the tensor that the stage computes."""
_KINDS: dict[type, type[StageSchedule]] = {
    Contraction: ContractionSchedule,
    SoftmaxContraction: SoftmaxSchedule,
    Loops: LoopsSchedule,
    Selection: LoopsSchedule,
    Scattering: LoopsSchedule,
}


def stage_schedules(groups: Iterable[Group], knobs: Mapping[str, Any]) -> StageSchedules:
    return {stage.target.name: read_knobs(_KINDS[type(stage)], knobs) for group in groups for stage in group.stages}
