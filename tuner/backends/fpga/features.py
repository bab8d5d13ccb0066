"""What a design will cost, in numbers that mean the same for both architectures. They only guide the search."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.image import Design
from ragtune.runtime.executors.fpga.isa import WORD_BYTES
from ragtune.runtime.executors.fpga.programs import CHANNEL_BYTES
from tuner.backends.fpga.parts import Part
from tuner.backends.fpga.plan import estimate
from tuner.ops.samples import Lengths


def features_of(design: Design, part: Part, batches: Sequence[Lengths]) -> dict[str, float]:
    samples = [lengths for batch in batches for lengths in batch.values()]
    rows = max(float(np.mean([lengths.sum() for lengths in samples])), 1.0)
    hardware, tiling, last = design.hardware, design.tiling, design.layers[-1]
    stages = [
        layer.padded_outputs / engine.columns * max(layer.padded_inputs / engine.depth, engine.columns / engine.lanes)
        for layer, engine in zip(design.layers, hardware.engines, strict=True)
    ]
    compute, stored = rows * max(stages), rows * last.padded_outputs * 2 / WORD_BYTES
    tiles, loaded = (max(float(mean), 1.0) for mean in np.mean([_traffic(design, each) for each in samples], axis=0))
    waiting = loaded + 2 * tiles * design.memory_latency
    overlaps = tiling is None or tiling.input_slots + tiling.weight_slots == 4
    cycles = max(compute, stored, waiting) if overlaps else max(compute, stored) + waiting
    useful, used = rows * sum(layer.inputs * layer.outputs for layer in design.layers), estimate(hardware, part)
    return {
        "log_work": math.log2(useful),
        "log_multipliers": math.log2(hardware.multipliers),
        "log_cycles_per_work": math.log2(cycles / useful),
        "log_tiles": math.log2(tiles),
        "log_tile_rows": math.log2(tiling.rows if tiling else 1),
        "log_tile_columns": math.log2(tiling.columns if tiling else last.padded_outputs),
        "log_fifo_words": math.log2(hardware.fifo_words + 1),
        "busy_share": useful / compute / hardware.multipliers,
        "load_share": waiting / (compute + waiting),
        "store_share": stored / (compute + stored),
        "stage_balance": min(stages) / max(stages),
        "overlaps": float(overlaps),
        "dsp_share": used.dsps / part.room.dsps if part.room.dsps else used.luts / part.room.luts,
        "block_ram_share": used.block_rams / part.room.block_rams,
    }


def _traffic(design: Design, lengths: Array) -> tuple[float, float]:
    """Tiles, and words read."""
    tiling, first = design.tiling, design.layers[0]
    weights = sum(layer.padded_outputs * (layer.padded_inputs + CHANNEL_BYTES) for layer in design.layers) / WORD_BYTES
    inputs = lengths.sum() * first.padded_inputs / WORD_BYTES
    if tiling is None:
        return 1.0, float(inputs)
    across = -(-first.padded_outputs // tiling.columns)
    down = np.ceil((lengths.sum(keepdims=True) if tiling.pack else lengths) / tiling.rows)
    down = down[down > 0] if design.grouped else down.sum(keepdims=True)
    if tiling.outer == "rows":
        loaded = inputs + weights * (1 + (down - 1) * max(1 - tiling.weight_slots / across, 0)).sum()
    else:
        again = np.maximum(down - tiling.input_slots, 0).sum() / max(down.sum(), 1)
        loaded = weights * len(down) + inputs * (1 + (across - 1) * again)
    return float(down.sum() * across), float(loaded)
