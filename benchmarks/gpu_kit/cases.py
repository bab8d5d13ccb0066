"""What the kit tunes and times, and the ratios that it is held to."""

from __future__ import annotations

from typing import Any

import numpy as np

TARGETS = {
    "attention": {"variable-length flash": 1.1, "padded": 2.0},
    "linear": {"packed": 0.9},
    "grouped_matmul": {"best": 1.2},
    "CoRa's encoder": {"padded": 2.0},
    "MiniLM": {"padded": 2.0},
}
"""By PyTorch's layout. `packed` is cuBLAS."""
TUNING_TARGET = 1.2
LENGTHS = {
    "cola": (4, 13, 48),
    "mnli": (5, 43, 128),
    "mrpc": (20, 59, 112),
    "wiki128": (10, 110, 128),
    "squad": (39, 190, 384),
    "race": (28, 361, 512),
}
"""The least, mean and greatest length in the files that were published with CoRa (Fegade et al., MLSys 2022)."""


def drawn_lengths(name: str) -> list[int]:
    """In place of a file that is not at hand: a beta distribution with its range and mean."""
    least, mean, most = LENGTHS[name]
    share = (mean - least) / (most - least)
    return (
        (least + (most - least) * np.random.default_rng(0).beta(5 * share, 5 * (1 - share), 4000))
        .round()
        .astype(int)
        .tolist()
    )


def _encoder(layers: int, width: int, heads: int, vocabulary: int) -> dict[str, int]:
    """For transformers' BERT. The weights are random, which changes no time."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


def _operators(heads: int, width: int) -> dict[str, dict[str, Any]]:
    fields = {
        "attention": {"heads": heads, "head_dim": width // heads},
        "linear": {"in_features": width, "out_features": 4 * width, "bias": True},
        "grouped_matmul": {"in_features": width // 2, "out_features": width},
    }
    return {kind: {"kind": kind, "dtype": "bfloat16", **own} for kind, own in fields.items()}


ON_A_GPU = {
    "operators": _operators(8, 512),
    "models": {"CoRa's encoder": _encoder(6, 512, 8, 1000), "MiniLM": _encoder(6, 384, 12, 30522)},
    "batch_sizes": [32, 512],
    "longest": 512,
}
REHEARSAL = {
    "operators": _operators(2, 32),
    "models": {"MiniLM": _encoder(1, 32, 2, 100)},
    "batch_sizes": [2],
    "longest": 24,
}
"""For the interpreter, which takes milliseconds for each block."""
