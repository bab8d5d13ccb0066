"""The kernels' stages, with those that packed operands and split reductions add."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ragtune.operators import Operator
from tuner.backends.gpu.cuda.arithmetic import INT8, Arithmetic, Product, arithmetic_of, is_stored_as
from tuner.backends.gpu.cuda.packing import packed
from tuner.backends.gpu.cuda.splitting import can_split, split
from tuner.backends.gpu.nest import NestSchedule, grouped, stages_of
from tuner.backends.gpu.storage import DeviceStorage
from tuner.lowering.algebra import make, swap
from tuner.lowering.definitions import Symbols
from tuner.lowering.nest import Group
from tuner.lowering.products import is_weights
from tuner.lowering.stages import TOTAL, Contraction, Loops, Stage


@dataclass(frozen=True)
class Staging(NestSchedule):
    arithmetic: str = "float32"
    pack_weights: bool = True
    pack_rows: bool = False
    split: int = 1


@dataclass(frozen=True)
class Stages:
    storage: DeviceStorage
    packing: tuple[Group, ...]
    """Those that read only weights."""
    groups: tuple[Group, ...]
    arithmetics: Mapping[str, Arithmetic]
    """By the target of each product."""
    partial: frozenset[str]
    """The targets that hold the parts of a reduction."""


@functools.lru_cache(maxsize=256)
def staged(operator: Operator, staging: Staging, tensor_cores: bool) -> Stages:
    symbols, found = stages_of(operator)
    weights, stages, arithmetics, partial, narrow = list[Loops](), list[Stage](), {}, set[str](), set[str]()
    for stage in found:
        arithmetic = isinstance(stage, Product) and arithmetic_of(stage, staging.arithmetic, symbols, tensor_cores)
        if arithmetic and isinstance(stage, Contraction):
            for side in ("rows", "columns"):
                stage, packs = _with_packed(stage, side, arithmetic, staging, symbols)
                narrow.update(each.target.name for each in packs[-1:])
                (weights if side == "columns" else stages).extend(packs)
        own = split(stage, staging.split, symbols) if staging.split > 1 and can_split(stage, symbols) else [stage]
        if len(own) > 1:
            partial.add(own[0].target.name)
        if arithmetic:
            arithmetics[own[0].target.name] = arithmetic
        stages += own
    packing, groups = grouped(symbols, weights, NestSchedule()), grouped(symbols, stages, staging, partial)
    return Stages(DeviceStorage(symbols, frozenset(narrow)), packing, groups, arithmetics, frozenset(partial))


def _with_packed(
    stage: Contraction, side: str, arithmetic: Arithmetic, staging: Staging, symbols: Symbols
) -> tuple[Contraction, list[Loops]]:
    """int8 needs each row's largest value first, so both its operands are packed."""
    if side == "rows":
        operand, wanted = stage.rows, staging.pack_rows and bool(symbols.dims[stage.rows.depth].size)
    else:
        operand, wanted = stage.columns, staging.pack_weights and is_weights(symbols, stage.columns)
    if arithmetic != INT8 and (not wanted or is_stored_as(arithmetic.dtype, operand, symbols)):
        return stage, []
    packs, operand, factor = packed(operand, arithmetic, stage.target, symbols)
    stage = replace(stage, value=swap(stage.value, TOTAL, make("*", TOTAL, factor))) if factor else stage
    return (replace(stage, rows=operand) if side == "rows" else replace(stage, columns=operand)), packs
