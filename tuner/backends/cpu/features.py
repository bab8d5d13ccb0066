"""What a schedule will cost, in numbers that mean the same for every operator and CPU. The cost model reads these."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tuner.backends.cpu.nodes import TileDot
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.slots import BALANCES
from tuner.backends.cpu.tally import Tally
from tuner.lowering.tiles import find
from tuner.ops.samples import Lengths, total_bytes

_COSTS = (
    "issued", "wasted", "tail", "stalled", "loads", "broadcasts", "steps", "tile_cycles", "tiles", "stored", "packed",
    "transposed", "weighed", "spilled", "streamed", "loop_loads", "gathered", "turns", "loops", "column_passes",
    "shared", "pieces", "tasks", "idle",
)  # fmt: skip
_SIZES = (
    "block_rows", "block_columns", "block_depth", "block_keys", "depth_a_word", "loop_vectors", "lookahead",
    "packs_rows", "packs_values", "prepacked", "fetches_weights", "masked", "gathers",
)  # fmt: skip
_WHERE_USED = ("prefetch", "rows_stay", "loop_rows", "loop_padded", "jam_rows", "dots", "narrow_rows", "tiny_rows")
_BYTES_A_CYCLE = 16


def features_of(plan: Plan, threads: int, batches: Sequence[Lengths]) -> dict[str, float]:
    tally, target, program = Tally(plan, threads, batches), plan.target, plan.program
    sums, largest, work = tally.sums, tally.largest, max(tally.sums["useful"], 1.0)
    touched = max(total_bytes(program, batches[0]), 1)
    nest = plan.variants[-1].nest
    features = {
        **{f"{name}_share": sums[name] / work for name in (*_COSTS, "short")},
        **{name: float(largest[name]) for name in _SIZES},
        "log_cycles": math.log2(max(tally.cycles + sums["idle"], 1.0) / threads),
        "log_all_cycles": math.log2((tally.all_cycles + touched / _BYTES_A_CYCLE) / threads),
        "cycles_share": tally.cycles / work,
        "log_work": math.log2(work),
        "intensity": work * plan.isa.lanes / touched,
        "block_intensity": work / max(sums["streamed"] + sums["loop_loads"] + sums["shared"], 1.0),
        "registers_share": largest["registers"] / plan.isa.registers,
        "kept_l1_share": largest["kept"] / target.l1_bytes,
        "passing_l1_share": largest["passing"] / target.l1_bytes,
        "private_l1_share": largest["private"] / target.l1_bytes,
        "block_l2_share": largest["block"] / target.l2_bytes,
        "shared_l2_share": 4 * plan.isa.lanes * sums["shared"] / target.l2_bytes,
        "batch_l2_share": touched / target.l2_bytes,
        "pieces_a_thread": sums["pieces"] / threads,
        "code_size": sums["code"],
        "stages": len(nest.stages),
        "groups": len(nest.groups),
        "launches": len(nest.launches),
        "over_tokens": any(group.over_tokens for group in nest.groups),
        "lanes": plan.isa.lanes,
        "registers": plan.isa.registers,
        "l1_kib": target.l1_bytes >> 10,
        "l2_kib": target.l2_bytes >> 10,
        "threads": threads,
    }
    for dot in find(plan.launches, TileDot):  # The last of each kind stands for all: in a portfolio, the long side's.
        tile = dot.tile
        if dot.body or dot.narrows:
            features |= {"tile_rows": tile.rows, "tile_vectors": tile.vectors, "tail_step": tile.tail_step}
        else:
            features |= {"value_rows": tile.rows, "value_vectors": tile.vectors}
        features["unroll"] = tile.unroll
    features |= {name: largest[name] for name in _WHERE_USED if name in largest}
    if threads > 1:
        features |= {name: plan.driver.balance == name for name in BALANCES}
    return {name: float(value) for name, value in features.items()}
