"""The batches that a whole model is timed on."""

from __future__ import annotations

from typing import Any

import numpy as np

from ragtune.runtime.steps import Steps
from workers.devices import device_of
from workers.measuring.messages import Task

_MOST_BATCHES = 16
_DRAWS = 16


def timed_lengths(task: Task, steps: Steps, held_out: bool) -> list[Any]:
    """Of several draws at each batch size, the one whose tokens are nearest their mean: few, and no lucky ones."""
    workload, pass_tokens = task.workload, device_of(task).pass_tokens(task.target)
    batches, sizes = [], workload.batch_sizes()

    def draw(size: int, count: int, seed: int) -> list[Any]:
        drawn = workload.draw(size, count, seed, held_out)
        return [batch["offsets"].clip(max=steps.max_length or np.iinfo(np.int64).max) for batch in drawn]

    for size in sizes:
        mean = max(float(np.mean(draw(size, min(max(4096 // size, 2), 64), 0))) * size, 1.0)
        count = min(max(int(pass_tokens / len(sizes) / mean), 1), _MOST_BATCHES)
        draws = (draw(size, count, seed) for seed in range(1, _DRAWS + 1))
        batches += min(draws, key=lambda lengths: abs(np.sum(lengths) / count - mean))
    return batches
