"""What a schedule will cost, in numbers that mean the same for every operator and CPU. The cost model reads these."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tuner.backends import Lengths
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.slots import BALANCES
from tuner.backends.cpu.tally import Tally
from tuner.ops.samples import total_bytes

_COSTS = (
    "issued", "wasted", "tail", "stalled", "loads", "broadcasts", "steps", "tile_cycles", "tiles", "stored", "packed",
    "transposed", "weighed", "spilled", "streamed", "loop_loads", "gathered", "turns", "loops", "column_passes",
    "shared", "pieces", "tasks", "idle",
)  # fmt: skip
_SIZES = (
    "block_rows", "block_columns", "block_depth", "block_keys", "depth_a_word", "loop_vectors", "lookahead",
    "packs_rows", "packs_values", "prepacked", "fetches_weights", "masked", "gathers",
)  # fmt: skip


def features_of(plan: Plan, threads: int, batches: Sequence[Lengths]) -> dict[str, float]:
    tally, s, target, program = Tally(plan, threads, batches), plan.settings, plan.target, plan.program
    sums, peaks, work = tally.sums, tally.peaks, max(tally.sums["useful"], 1.0)
    touched = max(total_bytes(program, batches[0]), 1)
    features = {
        **{f"{name}_share": sums[name] / work for name in (*_COSTS, "short")},
        **{name: float(peaks[name]) for name in _SIZES},
        "log_cycles": math.log2(max(tally.cycles + sums["idle"], 1.0) / threads),
        "cycles_share": tally.cycles / work,
        "log_work": math.log2(work),
        "intensity": work * plan.isa.lanes / touched,
        "block_intensity": work / max(sums["streamed"] + sums["loop_loads"] + sums["shared"], 1.0),
        "registers_share": peaks["registers"] / plan.isa.registers,
        "kept_l1_share": peaks["kept"] / target.l1_bytes,
        "passing_l1_share": peaks["passing"] / target.l1_bytes,
        "private_l1_share": peaks["private"] / target.l1_bytes,
        "block_l2_share": peaks["block"] / target.l2_bytes,
        "shared_l2_share": 4 * plan.isa.lanes * sums["shared"] / target.l2_bytes,
        "batch_l2_share": touched / target.l2_bytes,
        "pieces_a_thread": sums["pieces"] / threads,
        "code_size": sums["code"],
        "stages": len(plan.nest.stages),
        "groups": len(plan.nest.groups),
        "launches": len(plan.nest.launches),
        "over_tokens": any(group.over_tokens for group in plan.nest.groups),
        "lanes": plan.isa.lanes,
        "registers": plan.isa.registers,
        "l1_kib": target.l1_bytes >> 10,
        "l2_kib": target.l2_bytes >> 10,
        "threads": threads,
    }
    if peaks["registers"]:
        features |= {
            name: getattr(s, name) for name in ("tile_rows", "tile_vectors", "tail_step", "unroll", "prefetch")
        }
    if peaks["block_keys"]:
        features |= {"value_rows": s.value_rows, "value_vectors": s.value_vectors}
    if peaks["block_columns"]:
        features["rows_stay"] = s.stationary == "rows"
    if peaks["loop_vectors"]:
        features |= {"loop_rows": s.loop_rows, "loop_padded": s.loop_tail == "pad"}
    if threads > 1:
        features |= {name: s.balance == name for name in BALANCES}
    return {name: float(value) for name, value in features.items()}
