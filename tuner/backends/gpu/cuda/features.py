"""What a schedule will cost on an NVIDIA GPU, in numbers that mean the same for every operator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tuner.backends.blocks import Sizes
from tuner.backends.gpu.accounting import RESIDENT_THREADS, Counter, resident_blocks, work_features
from tuner.backends.gpu.cuda.arithmetic import FLOAT32
from tuner.backends.gpu.cuda.nodes import Plan, Tile, TileDot, TileLoad
from tuner.lowering.tiles import Loop, TiledStage, find
from tuner.ops.samples import Lengths

_SPARE_REGISTERS = 48


class TileCounter(Counter):
    def loops(self, tiled: TiledStage) -> list[Sizes]:
        (tile,), stage = find(tiled.body, Tile), tiled.stage
        loops = [*tile.loops, *find(tile.body, Loop)]
        turns = math.prod((np.ceil(self.extent(each.index) / each.block) for each in loops), start=self.blocks)
        elements = math.prod([*self.kernel.chunks.values(), *(each.block for each in loops)])
        useful = self.useful(stage)
        return [useful, turns * elements, useful * len(set(stage.reads)), turns]


def features_of(plan: Plan, batches: Sequence[Lengths]) -> dict[str, float]:
    """The tiles are those of the kernel that computes the most."""
    counted, kernel = work_features(plan, TileCounter, batches)
    registers = int(kernel.sums + 2 * kernel.elements / kernel.threads) + _SPARE_REGISTERS
    resident = resident_blocks(kernel.threads, registers, kernel.shared_bytes, plan.target)
    dot = next(iter(find(kernel.body, TileDot)), None)
    features = {
        **counted,
        "tensor_cores": bool(dot and dot.arithmetic != FLOAT32),
        "operand_bytes": dot.arithmetic.item_bytes if dot else 0,
        "computed_operands": sum(not load.is_copied for load in find(kernel.body, TileLoad)),
        "block_rows": dot.height if dot else 0,
        "block_columns": dot.width if dot else 0,
        "block_depth": dot.depth if dot else 0,
        "tile_reuse": dot.height * dot.width / (dot.height + dot.width) if dot else 0,
        "threads": kernel.threads,
        "stages": kernel.stages,
        "persistent": kernel.resident,
        "group_rows": kernel.group_rows,
        "parts": kernel.parts,
        "loop_elements": max(each.elements / each.threads for each in plan.kernels if not each.packs),
        "registers": registers,
        "shared_share": kernel.shared_bytes / plan.target.shared_bytes,
        "occupancy": resident * kernel.threads / RESIDENT_THREADS,
    }
    return {name: float(value) for name, value in features.items()}
