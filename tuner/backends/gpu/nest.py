"""Which of an operator's stages share a kernel on a GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.executors.gpu.plan import MAX_EXTENT
from tuner.lowering.definitions import Symbols
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Group, build_nest
from tuner.lowering.stages import Loops, Scattering, Stage
from tuner.ops import program_of
from tuner.ops.ir import Number, Tensor
from tuner.space import Knob


@dataclass(frozen=True)
class NestSchedule:
    fuse_tokens: bool = True
    fuse_stages: bool = True


def stages_of(operator: Operator) -> tuple[Symbols, list[Stage]]:
    symbols, stages = fuse(program_of(operator))
    for dim in symbols.dims.values():
        if (dim.size or 0) > MAX_EXTENT:
            raise InputError(f"{dim.name} has size {dim.size:,}, and the limit on a GPU is {MAX_EXTENT:,}")
    return symbols, list(_with_zeros(stages, symbols))


def grouped(
    symbols: Symbols, stages: Iterable[Stage], schedule: NestSchedule, alone: Collection[str] = ()
) -> tuple[Group, ...]:
    """Plain loops that follow one another may share a kernel, but for those whose targets are `alone`."""

    def shares(stage: Stage) -> bool:
        return schedule.fuse_stages and isinstance(stage, Loops) and stage.target.name not in alone

    runs: list[list[Stage]] = []
    for together, found in itertools.groupby(stages, shares):
        run = list(found)
        runs += [run] if together else [[stage] for stage in run]
    nests = [build_nest(symbols, run, "rows", tokens=schedule.fuse_tokens, side_by_side=False) for run in runs]
    return tuple(group for nest in nests for group in nest.groups)


@functools.lru_cache(maxsize=256)
def groups_of(operator: Operator, schedule: NestSchedule) -> tuple[Symbols, tuple[Group, ...]]:
    symbols, stages = stages_of(operator)
    return symbols, grouped(symbols, stages, schedule)


def nest_knobs(operator: Operator) -> Iterator[Knob]:
    def matters(**knobs: bool) -> bool:
        return groups_of(operator, NestSchedule(**knobs))[1] != groups_of(operator, NestSchedule())[1]

    if matters(fuse_tokens=False):
        yield Knob("fuse_tokens", (False, True), True, "tile all the batch's tokens at once, not segment by segment")
    if matters(fuse_stages=False):
        yield Knob("fuse_stages", (False, True), True, "plain loops that follow one another share a kernel")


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
