"""From a schedule to a plan: each group of the loop nest becomes a kernel, and each stage is tiled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ragtune.operators import Operator
from ragtune.runtime.executors.gpu.device import ITEM_BYTES
from ragtune.runtime.target import Target
from tuner.backends.blocks import power_of_two_over
from tuner.backends.gpu.cuda.arithmetic import Arithmetic, Product, has_tensor_cores, is_stored_as
from tuner.backends.gpu.cuda.loop_tiling import LoopsSchedule, loops_kernel
from tuner.backends.gpu.cuda.nodes import WARP, Kernel, Plan, TileDot, TileLoad
from tuner.backends.gpu.cuda.staging import Stages, Staging, staged
from tuner.backends.gpu.storage import DeviceStorage
from tuner.backends.knobs import read_knobs
from tuner.lowering.algebra import reads
from tuner.lowering.nest import Group
from tuner.lowering.stages import Contraction, Operand, SoftmaxContraction
from tuner.lowering.tiles import Loop, Node, Softmax, Store, TiledStage, find, weights_of
from tuner.ops.ir import free_indices

_SMALLEST_SIDE = 16


@dataclass(frozen=True)
class ProductSchedule:
    warps: int = 4
    stages: int = 2
    block_rows: int = 64
    block_columns: int = 64
    depth_block: int = 32
    head_block: int = 128
    value_block: int = 128
    group_rows: int = 1


@dataclass(frozen=True)
class OrderSchedule:
    """How blocks are mapped to pieces."""

    persistent: int = 0
    longest_first: bool = False


def plan_of(operator: Operator, knobs: Mapping[str, Any], target: Target) -> Plan:
    stages = staged(operator, read_knobs(Staging, knobs), has_tensor_cores(target))
    storage, order = stages.storage, read_knobs(OrderSchedule, knobs)
    kernels = [_kernel(f"kernel{n}", group, stages, knobs) for n, group in enumerate(stages.groups, 1)]
    by_segment = [kernel for kernel in kernels if not kernel.group.over_tokens and not kernel.scatter]
    sorts = order.longest_first and storage.symbols.program.segments != 1 and bool(by_segment)

    def ordered(kernel: Kernel) -> Kernel:
        ragged = sum(storage.symbols.dims[index].ragged for index in kernel.chunks)
        spaced = kernel in by_segment and ragged == 1 and not sorts
        return kernel if kernel.scatter else replace(kernel, spaced=spaced, resident=order.persistent)

    packing = (loops_kernel(f"pack{n}", group, LoopsSchedule(), storage) for n, group in enumerate(stages.packing, 1))
    return Plan((*(replace(each, packs=True) for each in packing), *map(ordered, kernels)), sorts, storage, target)


def _kernel(name: str, group: Group, stages: Stages, knobs: Mapping[str, Any]) -> Kernel:
    stage, storage = group.stages[0], stages.storage
    part = stage.target.dims[0] if stage.target.name in stages.partial else None
    if isinstance(stage, Product):
        tiler = _ProductTiler(storage, read_knobs(ProductSchedule, knobs), stages.arithmetics[stage.target.name])
        kernel = tiler.kernel(name, group, stage)
    else:
        kernel = loops_kernel(name, group, read_knobs(LoopsSchedule, knobs), storage, part)
    return replace(kernel, part=(part, storage.symbols.dims[part].size or 1)) if part else kernel


class _ProductTiler:
    def __init__(self, storage: DeviceStorage, schedule: ProductSchedule, arithmetic: Arithmetic) -> None:
        self.storage, self.schedule, self.arithmetic = storage, schedule, arithmetic

    def kernel(self, name: str, group: Group, stage: Product) -> Kernel:
        s = self.schedule
        body = self._contraction(stage) if isinstance(stage, Contraction) else self._softmax(stage)
        last = find(body, TileDot)[-1]
        rows, columns = last.rows.index, last.columns.index
        outer = [(index, 1) for index in stage.target.dims if index not in (rows, columns)]
        sizes = ((rows, last.height), *outer, (columns, last.width))
        tiled = TiledStage(stage, body=(*body, Store(stage.target, stage.value)))
        group_rows = s.group_rows if isinstance(stage, Contraction) else 1
        return Kernel(group, sizes, name, s.warps * WARP, stages=s.stages, group_rows=group_rows, body=(tiled,))

    def _contraction(self, stage: Contraction) -> tuple[Node, ...]:
        s = self.schedule
        depth = self._fitted(s.depth_block, stage.rows.depth, self.arithmetic.least_depth)
        rows = self._load(stage.rows, self._fitted(s.block_rows, stage.rows.index), depth)
        columns = self._load(stage.columns, self._fitted(s.block_columns, stage.columns.index), depth)
        dot = self._dot(stage.rows, rows.count, columns, "total")
        return (Loop(stage.rows.depth, depth, stage.condition, body=(rows, columns, dot)),)

    def _softmax(self, stage: SoftmaxContraction) -> tuple[Node, ...]:
        s = self.schedule
        depth, block = self._fitted(s.head_block, stage.keys.depth), self._fitted(s.block_columns, stage.keys.index)
        queries = self._load(stage.queries, self._fitted(s.block_rows, stage.queries.index), depth)
        keys = self._load(stage.keys, block, depth)
        values = self._load(stage.values, self._fitted(s.value_block, stage.values.index), block)
        scores = self._dot(stage.queries, queries.count, keys, "dot")
        mixing = Softmax(stage), values, self._dot(weights_of(stage), queries.count, values, "total")
        over_keys = Loop(stage.keys.index, block, stage.condition)
        if depth >= (self.storage.symbols.dims[stage.keys.depth].size or 0):
            return queries, replace(over_keys, body=(keys, scores, *mixing))
        return (replace(over_keys, body=(Loop(stage.keys.depth, depth, body=(queries, keys, scores)), *mixing)),)

    def _fitted(self, block: int, index: str, smallest: int = _SMALLEST_SIDE) -> int:
        return max(min(block, power_of_two_over(self.storage.symbols.dims[index].size or block)), smallest)

    def _dot(self, rows: Operand, height: int, columns: TileLoad, result: str) -> TileDot:
        return TileDot(rows, columns.operand, None, result, height, columns.count, columns.depth, self.arithmetic)

    def _load(self, operand: Operand, count: int, depth: int) -> TileLoad:
        storage, own = self.storage, self.arithmetic.item_bytes
        if is_stored_as(self.arithmetic.dtype, operand, storage.symbols):
            return TileLoad(operand, count, depth, own, is_copied=True)
        whole = {read for read in reads(operand.term) if {operand.index, operand.depth} <= free_indices(read)}
        sources = sum(ITEM_BYTES[storage.dtype(read.tensor)] for read in whole)
        return TileLoad(operand, count, depth, max(sources, own), is_copied=False)
