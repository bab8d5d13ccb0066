"""The shapes that a model runs, and those that its kernels then meet."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from ragtune import Workload
from ragtune.runtime.chunking import CHUNK_TOKENS

_QUANTILES = 1024


def fitted(workload: Workload, limit: int | None) -> tuple[dict[str, Any], str | None]:
    """The shapes with lengths cut to the model's positions, and a note that says so if any were."""
    shapes = workload.shapes.to_json()
    if "batches" in shapes:
        counts = Counter(length for batch in shapes["batches"] for length in batch)
    elif "histogram" in shapes:
        counts = Counter({int(length): count for length, count in shapes["histogram"].items()})
    else:
        counts = Counter(workload.quantiles(_QUANTILES)["offsets"].tolist())
    longest = shapes["distribution"]["max"] if "distribution" in shapes else max(counts)
    if limit is None or longest <= limit:
        return shapes, None
    if "batches" in shapes:
        shapes = {"batches": [[min(length, limit) for length in batch] for batch in shapes["batches"]]}
    else:
        cut: Counter[int] = Counter()
        for length, count in counts.items():
            cut[min(length, limit)] += count
        shapes = {"batch_size": shapes["batch_size"], "histogram": dict(cut)}
    share = sum(count for length, count in counts.items() if length > limit) / counts.total()
    return shapes, (
        f"the model has {limit} positions and the lengths reach {longest}, "
        f"so {share:.1%} of them were cut to {limit}, as its tokenizer would cut them"
    )


def chunked(workload: Workload, threads: int, chunk_tokens: int = CHUNK_TOKENS) -> dict[str, Any]:
    """The shapes that a kernel meets, since the runtime takes a large batch through the model a chunk at a time."""
    shapes, mean = workload.shapes.to_json(), float(workload.quantiles(_QUANTILES)["offsets"].mean())
    most = max(1, round(chunk_tokens * threads / max(mean, 1)))
    if "batches" in shapes:
        parts = (np.array_split(batch, math.ceil(len(batch) / most)) for batch in shapes["batches"])
        return {"batches": [chunk.tolist() for chunks in parts for chunk in chunks]}
    weights: Counter[int] = Counter()
    for size, weight in (workload.shapes.batch_size or {}).items():
        weights[min(int(size), most)] += weight
    return shapes | {"batch_size": dict(weights)}
