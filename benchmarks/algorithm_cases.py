"""Operators whose speed depends on the algorithm, each at several sizes. Each is a file of examples/, resized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Shapes, example, lognormal, uniform
from ragtune import Workload
from ragtune.shapes import histogram_key

AZURE_TRACE = "AzureLLMInferenceTrace_conv.csv"
_RECORDS = 500


@dataclass(frozen=True)
class Size:
    changes: dict[str, Any] = field(default_factory=dict)
    """To the example's fields, or to its `dims` if it is an expression."""
    shapes: Shapes | Callable[[Path], Shapes] | None = None
    """In place of the example's. A function reads them from the folder of length files."""


@dataclass(frozen=True)
class Case:
    operator: dict[str, Any] | str
    """A name stands for that example."""
    sizes: dict[str, Size]
    """The first is the main one."""
    is_one_segment: bool = False
    """It is there to show what a second thread gains."""
    named_peers: Sequence[str] = ()
    """Parts of labels. The fastest peer with each is timed, even if it loses clearly."""
    relatives: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Changes to the operator, whose kernels take turns on the same values. None takes a field away."""

    @property
    def main_size(self) -> str:
        return next(iter(self.sizes))

    def workload(self, size: str, folder: Path) -> Workload:
        """Only decoding reads `folder`, for the Azure trace."""
        chosen = self.sizes[size]
        base = example(self.operator) if isinstance(self.operator, str) else {"operator": self.operator}
        operator = dict(base["operator"])
        if operator["kind"] == "expression":
            operator["dims"] = operator["dims"] | chosen.changes
        else:
            operator |= chosen.changes
        shapes = chosen.shapes(folder) if callable(chosen.shapes) else chosen.shapes or base["shapes"]
        return Workload.parse({"operator": operator, "shapes": shapes})

    def relative(self, label: str, workload: Workload) -> Workload:
        given = workload.to_json()
        fields = given["operator"] | self.relatives[label]
        return Workload.parse(given | {"operator": {name: each for name, each in fields.items() if each is not None}})


def power_law(nodes: int) -> Shapes:
    return {**example("neighbour_sum")["shapes"], "batch_size": nodes}


def _two_sets(batch_size: int, queries: int, points: int) -> Shapes:
    """Each side has from half to one and a half times its mean."""
    rng = np.random.default_rng(0)
    sides = [rng.integers(mean // 2, mean * 3 // 2, _RECORDS).tolist() for mean in (queries, points)]
    records = [{"offsets": i, "point_offsets": j} for i, j in zip(*sides, strict=True)]
    return {"batch_size": batch_size, "lengths": records}


def decoding(heads: int, kv_heads: int, head_dim: int, batch_size: int) -> Size:
    def shapes(folder: Path) -> Shapes:
        contexts = np.loadtxt(folder / AZURE_TRACE, np.int64, delimiter=",", skiprows=1, usecols=1).tolist()
        counts = Counter(histogram_key({"offsets": 1, "kv_offsets": length}) for length in contexts)
        return {"batch_size": batch_size, "histogram": dict(counts)}

    return Size({"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}, shapes)


def _long_decoding(heads: int, kv_heads: int, head_dim: int, keys: int) -> Size:
    shapes = {"batch_size": 1, "lengths": [{"offsets": 1, "kv_offsets": keys}]}
    return Size({"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}, shapes)


def _long(features: int, rows: int) -> Size:
    return Size({"features": features}, {"batch_size": 1, "lengths": [rows]})


_LINEAR_ATTENTION = {
    "4x64": Size(),
    "8x32-long": Size({"h": 8, "d": 32, "e": 32}, lognormal(4, 1500, 0.4, 3072)),
    "8x64-short": Size({"h": 8}, lognormal(32, 60, 0.6, 512)),
    "2x128": Size({"h": 2, "d": 128, "e": 128}, lognormal(8, 500, 0.6, 2048)),
}
_TINY = {str(features): Size({"features": features}) for features in (4, 1, 3, 8)}
_LONG = {"64": _long(64, 100_000), "8": _long(8, 500_000), "384": _long(384, 20_000)}

CASES = {
    "grouped_decoding": Case(
        "grouped_decoding",
        {
            "32over8x128": decoding(32, 8, 128, 16),
            "14over2x64": decoding(14, 2, 64, 32),
            "8over1x128": decoding(8, 1, 128, 32),
        },
    ),
    "decoding": Case(
        "decoding",
        {"12x64": decoding(12, 12, 64, 16), "32x128": decoding(32, 32, 128, 4), "4x64": decoding(4, 4, 64, 32)},
    ),
    "running_sum": Case(
        "running_sum",
        {
            "64": Size(),
            "8-long": Size({"d": 8}, lognormal(16, 1500, 0.5, 4096)),
            "256-short": Size({"d": 256}, lognormal(64, 60, 0.6, 512)),
        },
    ),
    "linear_attention": Case("linear_attention", _LINEAR_ATTENTION),
    "causal_linear_attention": Case("causal_linear_attention", _LINEAR_ATTENTION),
    "nearest_point": Case(
        "nearest_point",
        {
            "1000x1000": Size({}, _two_sets(16, 1000, 1000)),
            "100x100": Size({}, _two_sets(256, 100, 100)),
            "500x8000": Size({}, _two_sets(4, 500, 8000)),
        },
    ),
    "nearest_neighbour": Case(
        "nearest_neighbour",
        {
            "96": Size({}, _two_sets(16, 300, 500)),
            "100-small": Size({"d": 100}, _two_sets(128, 30, 100)),
            "128-large": Size({"d": 128}, _two_sets(4, 500, 2000)),
        },
    ),
    "weighted_bags": Case(
        "weighted_bags",
        {
            "64": Size(),
            "16": Size({"d": 16, "n": {"typical": 2_000_000}}),
            "128": Size({"d": 128, "n": {"typical": 250_000}}),
        },
    ),
    "low_rank_adapter": Case(
        "low_rank_adapter",
        {
            "rank16": Size(),
            "rank8-one-row": Size({"r": 8, "k": 4096, "n": 4096}, uniform(64, 1, 1)),
            "rank64-prompts": Size({"r": 64, "k": 1024, "n": 1024}, lognormal(8, 300, 0.8, 2048)),
        },
    ),
    "tiny_sums": Case("tiny_sums", _TINY),
    "target_attention": Case(
        "target_attention",
        {
            "64": Size(),
            "32-short": Size({"d": 32}, lognormal(2048, 15, 0.8, 200)),
            "128-long": Size({"d": 128}, lognormal(64, 400, 0.8, 4096)),
        },
    ),
    "pointwise_attention": Case(
        "pointwise_attention",
        {
            "4x64": Size(),
            "2x32-short": Size({"h": 2, "d": 32, "e": 32}, lognormal(128, 40, 0.8, 256)),
            "4x128-long": Size({"d": 128, "e": 128}, lognormal(4, 700, 0.5, 2048)),
        },
    ),
    "tiny_softmax": Case("tiny_softmax", _TINY),
    "few_rows_linear": Case(
        "few_rows_linear",
        {
            "2048x2048": Size(),
            "768x3072": Size({"in_features": 768, "out_features": 3072}),
            "4096x4096": Size({"in_features": 4096, "out_features": 4096}),
        },
    ),
    "neighbour_sum": Case(
        "neighbour_sum",
        {
            "64": Size(),
            "16": Size({"d": 16}),
            "128-small": Size({"d": 128, "n": {"typical": 20_000}}, power_law(20_000)),
        },
    ),
    "long_sum": Case({"kind": "segment_reduce"}, _LONG, is_one_segment=True),
    "long_softmax": Case({"kind": "segment_softmax"}, _LONG, is_one_segment=True),
    "long_decoding": Case(
        "grouped_decoding",
        {
            "8over1x128": _long_decoding(8, 1, 128, 32_768),
            "14over2x64": _long_decoding(14, 2, 64, 32_768),
            "32over8x128": _long_decoding(32, 8, 128, 8192),
        },
        is_one_segment=True,
    ),
}
