"""Attention with grouped heads, over pages or over packed keys."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.attention import Batch, attention_case, paged_batch, ragged_batch
from benchmarks.flashinfer.case import Case
from benchmarks.flashinfer.definition import Definition


def paged_case(definition: Definition, rng: np.random.Generator) -> Case:
    return _case(definition, paged_batch(definition, rng), "k_cache", "v_cache")


def ragged_case(definition: Definition, rng: np.random.Generator) -> Case:
    return _case(definition, ragged_batch(definition, rng), "k", "v")


def _case(definition: Definition, batch: Batch, keys: str, values: str) -> Case:
    sizes = definition.sizes
    place = f"{batch.key},h // {sizes['num_qo_heads'] // sizes['num_kv_heads']},d"
    return attention_case(
        definition,
        batch,
        {"g": sizes["num_kv_heads"], "d": sizes["head_dim"]},
        {"q": "ihd", keys: batch.key_dims + "gd", values: batch.key_dims + "gd"},
        f"sum(d, q[i,h,d] * {keys}[{place}])",
        f"{values}[{place}]",
    )
