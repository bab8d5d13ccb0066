"""What a schedule will cost on a GPU, in numbers that mean the same for every operator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tuner.backends.blocks import Sizes
from tuner.backends.gpu.accounting import RESIDENT_THREADS, Counter, resident_blocks, work_features
from tuner.backends.gpu.nodes import SortedScatter
from tuner.backends.gpu.opencl.nodes import BlockDot, Kernel, Plan, SharedLoad, Team
from tuner.lowering.tiles import TiledStage, find
from tuner.ops.samples import Lengths


class TeamCounter(Counter):
    def loops(self, tiled: TiledStage) -> list[Sizes]:
        stage, (team,) = tiled.stage, find(tiled.body, Team)
        chunks, threads = self.kernel.chunks, self.kernel.threads
        whole = (index for index in stage.target.dims if index in stage.indices and index not in chunks)
        piece = self.volume(whole) * math.prod(chunks.values())
        steps = np.ceil(self.volume(stage.reduced) / (team.size * team.width / team.results))
        turns = self.blocks * np.ceil(piece / team.results / (threads / team.size)) * steps
        useful = self.useful(stage)
        return [useful, turns * threads * team.width, useful * len(set(stage.reads)), turns]


def features_of(plan: Plan, batches: Sequence[Lengths]) -> dict[str, float]:
    counted, kernel = work_features(plan, TeamCounter, batches)
    resident = resident_blocks(kernel.threads, kernel.registers, 4 * kernel.shared_words, plan.target)
    reuse = 0.0
    if dots := find(kernel.body, BlockDot):
        tile = dots[0].tile
        reuse = tile.sums / (tile.thread_rows + tile.thread_columns)
    features = {
        **_sizes(plan.kernels),
        **counted,
        "register_reuse": reuse,
        "registers": kernel.registers,
        "shared_share": 4 * kernel.shared_words / plan.target.shared_bytes,
        "occupancy": resident * kernel.threads / RESIDENT_THREADS,
    }
    return {name: float(value) for name, value in features.items()}


def _sizes(kernels: Sequence[Kernel]) -> dict[str, float]:
    """The largest of each size in any kernel, or 0 if none has it."""
    dots, loads, teams = find(kernels, BlockDot), find(kernels, SharedLoad), find(kernels, Team)
    plain = [kernel for kernel in kernels if not find(kernel.body, BlockDot)]
    scores, totals = [dot for dot in dots if dot.result != "total"], [dot for dot in dots if dot.result == "total"]
    sizes: dict[str, Sequence[int]] = {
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
