"""Latent attention: against the compressed cache, or with keys that are wider than the values."""

from __future__ import annotations

import numpy as np

from benchmarks.flashinfer.attention import attention_case, paged_batch, ragged_batch
from benchmarks.flashinfer.case import Case
from benchmarks.flashinfer.definition import Definition


def paged_case(definition: Definition, rng: np.random.Generator) -> Case:
    batch = paged_batch(definition, rng)
    return attention_case(
        definition,
        batch,
        {"d": definition.sizes["head_dim_ckv"], "r": definition.sizes["head_dim_kpe"]},
        {"q_nope": "ihd", "q_pe": "ihr", "ckv_cache": "ntd", "kpe_cache": "ntr"},
        f"sum(d, q_nope[i,h,d] * ckv_cache[{batch.key},d]) + sum(r, q_pe[i,h,r] * kpe_cache[{batch.key},r])",
        f"ckv_cache[{batch.key},d]",
    )


def ragged_case(definition: Definition, rng: np.random.Generator) -> Case:
    return attention_case(
        definition,
        ragged_batch(definition, rng),
        {"c": definition.sizes["qk_dim"], "d": definition.sizes["vo_dim"]},
        {"q": "ihc", "k": "jhc", "v": "jhd"},
        "sum(c, q[i,h,c] * k[j,h,c])",
        "v[j,h,d]",
    )
