"""What a schedule will cost on a GPU, in numbers that mean the same for every operator."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tuner.backends.gpu.accounting import work_of
from tuner.backends.gpu.microkernels import MULTIPLY_ADD
from tuner.backends.gpu.nodes import BlockDot, Kernel, SharedLoad, SortedScatter, Team
from tuner.backends.gpu.plan import Plan
from tuner.lowering.tiles import find
from tuner.ops.samples import Lengths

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
    reuse = 0.0
    if dots := find(kernel.body, BlockDot):
        tile = dots[0].tile
        reuse = tile.sums / (tile.thread_rows + tile.thread_columns)
    features = {
        **_sizes(plan.kernels),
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
        "launches": len(plan.kernels) + 2 * len(plan.scatters) + plan.has_prelude,
        "sorts": plan.sorts,
        "over_tokens": any(each.group.over_tokens for each in plan.kernels),
    }
    return {name: float(value) for name, value in features.items()}


def _sizes(kernels: Sequence[Kernel]) -> dict[str, float]:
    """The largest of each size in any kernel, or 0 if none has it."""
    dots, loads, teams = find(kernels, BlockDot), find(kernels, SharedLoad), find(kernels, Team)
    plain = [kernel for kernel in kernels if not find(kernel.body, BlockDot)]
    scores, totals = [dot for dot in dots if dot.result != "total"], [dot for dot in dots if dot.result == "total"]
    sizes: dict[str, Sequence[int]] = {
        "tensor_cores": [dot.tile.kernel != MULTIPLY_ADD for dot in dots],
        "threads": [kernel.threads for kernel in kernels if kernel not in plain],
        "threads_across": [dot.tile.across for dot in dots],
        "block_rows": [dot.tile.rows for dot in totals],
        "block_columns": [dot.tile.columns for dot in totals],
        "block_depth": [dot.depth for dot in totals],
        "score_depth": [dot.depth for dot in scores],
        "held_words": [load.held_words for load in loads],
        "load_width": [load.width for load in loads],
        "loop_threads": [kernel.threads for kernel in plain],
        "loop_piece": [math.prod(kernel.chunks.values()) for kernel in plain],
        "loop_width": [team.width for team in teams] + [each.width for each in find(kernels, SortedScatter)],
        "row_team": [team.size for team in teams if team.along_reduction],
        "column_team": [team.size for team in teams if not team.along_reduction],
    }
    return {name: max(values, default=0) for name, values in sizes.items()}
