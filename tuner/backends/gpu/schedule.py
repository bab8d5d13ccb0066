"""A schedule for the loop nest, and one for each of its stages. space.py describes the knobs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ragtune.operators import Operator
from tuner.backends.knobs import read_knobs
from tuner.lowering.definitions import Symbols
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Group, build_nest
from tuner.lowering.stages import Contraction, Loops, Scattering, Selection, SoftmaxContraction, Stage
from tuner.ops import program_of
from tuner.ops.ir import Number, Tensor


@dataclass(frozen=True)
class NestSchedule:
    """Which stages share a kernel, and how blocks are mapped to segments."""

    fuse_tokens: bool = True
    fuse_stages: bool = True
    longest_first: bool = True


@dataclass(frozen=True)
class ProductSchedule:
    arithmetic: str = "float32"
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


def _with_zeros(stages: Iterable[Stage], symbols: Symbols) -> Iterator[Stage]:
    """A scatter stores only the places that have terms, so plain loops first clear a target that it adds into."""
    for stage in stages:
        if isinstance(stage, Scattering) and stage.scatter.adds:
            yield Loops(_with_distinct_indices(stage.target, symbols), Number(0))
        yield stage


def _with_distinct_indices(target: Tensor, symbols: Symbols) -> Tensor:
    """A scatter's target may have a dimension twice, as a graph's matrix does. Loops need an index for each axis."""
    dims = [symbols.fresh_index(name) if name in target.dims[:at] else name for at, name in enumerate(target.dims)]
    symbols.tensors[target.name] = replace(target, dims=tuple(dims))
    return symbols.tensors[target.name]


@functools.lru_cache(maxsize=256)
def groups_of(operator: Operator, schedule: NestSchedule) -> tuple[Symbols, tuple[Group, ...]]:
    """A product, a rank or a scatter has a kernel to itself. Plain loops that follow one another may share one."""
    symbols, stages = fuse(program_of(operator))
    runs: list[list[Stage]] = []
    for plain, found in itertools.groupby(_with_zeros(stages, symbols), lambda stage: isinstance(stage, Loops)):
        if plain and schedule.fuse_stages:
            runs.append(list(found))
        else:
            runs += [[stage] for stage in found]
    nests = [build_nest(symbols, run, "rows", tokens=schedule.fuse_tokens, side_by_side=False) for run in runs]
    return symbols, tuple(group for nest in nests for group in nest.groups)
