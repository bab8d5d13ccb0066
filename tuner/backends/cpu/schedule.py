"""A schedule for the loop nest, and one for each of its stages. space.py describes the knobs.

A knob that a stored schedule lacks keeps the value here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ragtune.operators import Operator
from tuner.backends.cpu.lanes import Lanes
from tuner.backends.knobs import read_knobs
from tuner.lowering.definitions import Symbols
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import Fusion, Nest, build_nest
from tuner.lowering.stages import Contraction, SoftmaxContraction, Stage
from tuner.lowering.structure import Product, Recompute, Structure, statement_of
from tuner.ops import program_of
from tuner.rewrites import apply_rules
from tuner.rewrites.rule import Algorithm


@dataclass(frozen=True)
class NestSchedule:
    """Which stages there are, and which share a loop."""

    algorithm: Algorithm = field(default_factory=Algorithm)
    short: frozenset[str] = frozenset()
    products: tuple[tuple[str, Product], ...] = ()
    few_rows: int = 0
    recompute: Recompute = "once"
    fuse_products: bool = False
    fuse_reductions: bool = False
    fuse_epilogue: bool = True
    transpose: bool = False
    fuse_stages: Fusion = "rows"
    fuse_tokens: bool = True
    side_by_side: bool = True


@dataclass(frozen=True)
class DriverSchedule:
    """How a call finds its segments and shares out its work."""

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
    unpack_rows: int = 8
    streams: int = 1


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
    lanes: Lanes = "auto"
    narrow_rows: int = 0
    tiny_rows: int = 0
    jam_rows: int = 1
    jam_sums: int = 8
    sum_rows: int = 16
    fetch_rows: int = 0
    share_scatter: bool = True


StageSchedule = ContractionSchedule | SoftmaxSchedule | LoopsSchedule
StageSchedules = Mapping[str, StageSchedule]
"""By the name of the tensor that the stage computes."""
_KINDS: dict[type, type[StageSchedule]] = {
    Contraction: ContractionSchedule,
    SoftmaxContraction: SoftmaxSchedule,
}


def stage_schedules(nest: Nest, knobs: Mapping[str, Any]) -> StageSchedules:
    """A knob named `KNOB.TENSOR` is for the stages that compute that statement."""
    schedules = {}
    for stage in nest.stages:
        suffix = f".{statement_of(stage.target.name)}"
        own = {name.removesuffix(suffix): value for name, value in knobs.items() if name.endswith(suffix)}
        schedules[stage.target.name] = read_knobs(_KINDS.get(type(stage), LoopsSchedule), {**knobs, **own})
    return schedules


@functools.lru_cache(maxsize=1024)
def nest_of(operator: Operator, schedule: NestSchedule) -> Nest:
    structure = Structure(
        epilogues=schedule.fuse_epilogue,
        transpose=schedule.transpose,
        recompute=schedule.recompute,
        chains=schedule.fuse_products,
        folds=schedule.fuse_reductions,
        few_rows=schedule.few_rows,
        short=schedule.short,
        products=schedule.products,
    )
    symbols, stages = _stages_of(operator, schedule.algorithm, structure)
    fusion, tokens = schedule.fuse_stages, schedule.fuse_tokens
    nest = build_nest(symbols, stages, fusion, tokens=tokens, side_by_side=schedule.side_by_side)
    return replace(nest, short=schedule.short)


@functools.lru_cache(maxsize=1024)
def _stages_of(operator: Operator, algorithm: Algorithm, structure: Structure) -> tuple[Symbols, list[Stage]]:
    return fuse(program_of(operator), structure, functools.partial(apply_rules, algorithm, structure))
