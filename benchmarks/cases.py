"""The operators of the benchmark matrix, and their workloads for a length file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ragtune import Workload
from ragtune.lengths import read_lengths

BATCH_SIZE = 32
_RECORDED_BATCHES = 64
_EMPTY_GROUPS = 4


@dataclass(frozen=True)
class Case:
    operator: dict[str, Any]
    goal: float
    """The speed-up over the best peer to reach, in geometric mean over the files."""

    def workload(self, lengths: Path, seed: int = 0) -> Workload:
        shapes = {**read_lengths(lengths), "batch_size": BATCH_SIZE}
        if "groups" in self.operator:
            shapes = {"batches": _routed(shapes, self.operator["groups"], seed)}
        return Workload.parse({"operator": self.operator, "shapes": shapes})


_ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
CASES = {
    "attention": Case(_ATTENTION, 1.25),
    "causal": Case({**_ATTENTION, "causal": True}, 1.5),
    "linear": Case(
        {"kind": "linear", "in_features": 512, "out_features": 2048, "bias": True, "activation": "gelu"}, 1.0
    ),
    "grouped_matmul": Case({"kind": "grouped_matmul", "groups": 16, "in_features": 512, "out_features": 1024}, 1.1),
}


def _routed(shapes: dict[str, Any], groups: int, seed: int) -> list[list[int]]:
    """Tokens per expert: a batch's tokens go to the experts by Zipf's law, in a new order each time, some to none."""
    sequences = Workload.parse({"operator": _ATTENTION, "shapes": shapes})
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, groups + 1)
    shares[-_EMPTY_GROUPS:] = 0
    return [
        rng.multinomial(batch["offsets"].sum(), rng.permutation(shares / shares.sum())).tolist()
        for batch in sequences.draw(BATCH_SIZE, _RECORDED_BATCHES, seed)
    ]
