"""The operators of the benchmark matrix, and the shapes that each is run on."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ragtune import Workload
from ragtune.lengths import read_lengths

BATCH_SIZE = 32
_RECORDED_BATCHES = 64
_EMPTY_GROUPS = 4
_RECORDS = 2000
ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}

Shapes = dict[str, Any]


def lognormal(batch_size: int, median: int, sigma: float, longest: int) -> Shapes:
    distribution = {"name": "lognormal", "median": median, "sigma": sigma, "max": longest}
    return {"batch_size": batch_size, "distribution": distribution}


def uniform(batch_size: int, shortest: int, longest: int) -> Shapes:
    return {"batch_size": batch_size, "distribution": {"name": "uniform", "min": shortest, "max": longest}}


def expression(dims: dict[str, Any], inputs: dict[str, Any], *compute: str, **fields: Any) -> dict[str, Any]:
    return {"kind": "expression", "dims": dims, "inputs": inputs, "compute": compute, **fields}


def example(name: str) -> dict[str, Any]:
    return json.loads((Path(__file__).parent.parent / "examples" / f"{name}.json").read_text())


def _sequences(lengths: Path, seed: int) -> Shapes:
    return {**read_lengths(lengths), "batch_size": BATCH_SIZE}


def _drawn(lengths: Path, size: int, count: int, seed: int) -> list[np.ndarray]:
    workload = Workload.parse({"operator": ATTENTION, "shapes": {**read_lengths(lengths), "batch_size": size}})
    return [batch["offsets"] for batch in workload.draw(size, count, seed)]


def _routed(lengths: Path, seed: int) -> Shapes:
    """Tokens per expert: a batch's tokens go to 16 experts by Zipf's law, in a new order each time, some to none."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, 17)
    shares[-_EMPTY_GROUPS:] = 0
    batches = _drawn(lengths, BATCH_SIZE, _RECORDED_BATCHES, seed)
    return {"batches": [rng.multinomial(b.sum(), rng.permutation(shares / shares.sum())).tolist() for b in batches]}


def _queries_and_documents(lengths: Path, seed: int) -> Shapes:
    queries = np.random.default_rng(seed).integers(8, 33, _RECORDS).tolist()
    documents = _drawn(lengths, _RECORDS, 1, seed)[0].tolist()
    return {"lengths": [{"offsets": q, "doc_offsets": d} for q, d in zip(queries, documents, strict=True)]}


def _matrices(sizes: Path, seed: int) -> Shapes:
    sides = np.random.default_rng(seed).integers(16, 513, (_RECORDS, 3)).tolist()
    return {"lengths": [dict(zip(("m_offsets", "n_offsets", "k_offsets"), each, strict=True)) for each in sides]}


def _prompts(trace: Path, seed: int) -> Shapes:
    return {**read_lengths(trace.with_name("AzureLLMInferenceTrace_conv.csv"), "ContextTokens"), "batch_size": 8}


@dataclass(frozen=True)
class Case:
    operator: dict[str, Any]
    shapes: Callable[[Path, int], Shapes] = _sequences
    """From a length file, or a name in `sources`, and a seed."""
    sources: Sequence[str] = ()
    """What it runs on, if not the length files."""

    def workload(self, lengths: Path, seed: int = 0) -> Workload:
        return Workload.parse({"operator": self.operator, "shapes": self.shapes(lengths, seed)})


_LINEAR = {"kind": "linear", "in_features": 512, "out_features": 2048, "bias": True, "activation": "gelu"}
_GRAPH = example("neighbour_sum")
CASES = {
    "attention": Case(ATTENTION),
    "causal": Case({**ATTENTION, "causal": True}),
    "linear": Case(_LINEAR),
    "grouped_matmul": Case({"kind": "grouped_matmul", "groups": 16, "in_features": 512, "out_features": 1024}, _routed),
    "attention_bfloat16": Case({**ATTENTION, "dtype": "bfloat16"}),
    "linear_bfloat16": Case({**_LINEAR, "precision": "bfloat16"}),
    "linear_int8": Case({**_LINEAR, "precision": "int8"}),
    "causal_prompts": Case({**ATTENTION, "causal": True}, _prompts, ["azure"]),
    "projected_attention": Case(example("projected_attention")["operator"]),
    "segment_reduce": Case({"kind": "segment_reduce", "features": 384, "reduce": "mean"}),
    "segment_softmax": Case({"kind": "segment_softmax", "features": 64}),
    "late_interaction": Case(example("late_interaction")["operator"], _queries_and_documents),
    "neighbour_sum": Case(_GRAPH["operator"], lambda name, seed: _GRAPH["shapes"], ["power-law"]),
    "vgemm": Case({"kind": "vgemm"}, _matrices, ["16-512"]),
    "trmm": Case({"kind": "trmm"}, lambda size, seed: {"lengths": [int(size.stem)]}, ["512", "1024", "2048"]),
}
