"""What a schedule will cost on a GPU, in numbers that mean the same for every operator."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tuner.backends import Lengths
from tuner.backends.gpu.accounting import work_of
from tuner.backends.gpu.plan import Plan
from tuner.lowering.stages import Contraction, SoftmaxContraction

_MOST_SEGMENTS = 512
_REGISTER_FILE, _RESIDENT_THREADS = 1 << 16, 2048
"""Of one multiprocessor, on every NVIDIA GPU for servers. Elsewhere the occupancy is only a guide."""


def features_of(plan: Plan, batches: Sequence[Lengths]) -> dict[str, float]:
    samples = [{name: each[:_MOST_SEGMENTS] for name, each in lengths.items()} for lengths in batches]
    by_kernel = list(zip(*(work_of(plan, lengths) for lengths in samples), strict=True))

    def total(name: str) -> float:
        return max(sum(getattr(work, name) for works in by_kernel for work in works) / len(samples), 1.0)

    kernel = max(zip(plan.kernels, by_kernel, strict=True), key=lambda pair: sum(w.computed for w in pair[1]))[0]
    resident = min(
        _RESIDENT_THREADS // kernel.threads,
        _REGISTER_FILE // (kernel.threads * kernel.registers),
        plan.target.shared_bytes // max(4 * kernel.shared_words, 1),
    )
    stage, reuse = kernel.group.stages[0], 0.0
    if isinstance(stage, Contraction | SoftmaxContraction):
        tile = (plan.product(stage) if isinstance(stage, Contraction) else plan.scores(stage)).tile
        reuse = tile.sums / (tile.thread_rows + tile.thread_columns)
    settings = dataclasses.asdict(plan.settings) | {"arithmetic": plan.tensor_cores}
    return {
        **{f"knob_{name}": float(value) for name, value in settings.items()},
        "log_work": math.log2(total("useful")),
        "log_blocks": math.log2(total("blocks")),
        "log_turns": math.log2(total("turns")),
        "issued_share": total("computed") / total("useful"),
        "loaded_share": total("loaded") / total("useful"),
        "longest_block_share": total("longest") / total("computed"),
        "register_reuse": reuse,
        "registers": kernel.registers,
        "shared_share": 4 * kernel.shared_words / plan.target.shared_bytes,
        "occupancy": resident * kernel.threads / _RESIDENT_THREADS,
        "launches": len(plan.kernels) + (plan.sorts or bool(plan.tables)),
    }
