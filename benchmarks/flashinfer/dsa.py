"""Sparse attention: an indexer picks each query's keys, and latent attention reads only those."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from benchmarks.flashinfer.attention import LOG2_E, SCALE, page_table
from benchmarks.flashinfer.case import FLOAT8_VALUES, Case, Fields, as_stored, expression, offsets_of
from benchmarks.flashinfer.definition import Definition

_SHARES_KEPT = (1, 0.5, 0, 0.01)
"""Of each token's indices. The others are -1."""


def case(definition: Definition, rng: np.random.Generator) -> Case:
    return (_attention if "sparse_indices" in definition.inputs else _indexer)(definition, rng)


def _attention(definition: Definition, rng: np.random.Generator) -> Case:
    sizes, tokens = definition.sizes, len(_SHARES_KEPT)
    slots = 2 * sizes["topk"]
    picks = np.array([rng.permutation(slots)[: sizes["topk"]] for _ in range(tokens)])
    picks[rng.random(picks.shape) >= np.array(_SHARES_KEPT)[:, None]] = -1
    axes = {"num_tokens": tokens, "num_pages": slots // sizes["page_size"]}
    inputs = definition.draw(rng, axes, sparse_indices=picks, sm_scale=SCALE)
    widths = {"h": sizes["num_qo_heads"], "d": sizes["head_dim_ckv"], "r": sizes["head_dim_kpe"]}
    chosen = {"sparse_indices": {"dims": ["j"], "index_into": "n", "skip": -1}}
    latent, rotary = "ckv_cache[sparse_indices[j],d]", "kpe_cache[sparse_indices[j],r]"
    score = f"(sum(d, q_nope[b,h,d] * {latent}) + sum(r, q_pe[b,h,r] * {rotary})) * sm_scale"
    operator = expression(
        definition,
        {"j": "offsets", "n": {"typical": 100_000}, **widths},
        {"q_nope": "bhd", "q_pe": "bhr", "ckv_cache": "nd", "kpe_cache": "nr", "sm_scale": "", **chosen},
        [
            f"s[h,j] = where(sparse_indices[j] >= 0, {score}, -inf)",
            "p[h,j] = softmax(j, s[h,j])",
            f"output[b,h,d] = sum(j, p[h,j] * {latent})",
            f"lse[b,h] = logsumexp(j, s[h,j]) * {LOG2_E!r}",
        ],
    )
    views: Fields = {name: inputs[name].reshape(slots, -1) for name in ("ckv_cache", "kpe_cache")}
    views["sparse_indices"] = inputs["sparse_indices"].ravel()
    return Case(operator, inputs, {**inputs, **views, "offsets": offsets_of([sizes["topk"]] * tokens)})


def _indexer(definition: Definition, rng: np.random.Generator) -> Case:
    """A page holds its keys in float8, and then a float32 scale for each. The kernel gets it as both types."""
    size, width, kept = (definition.sizes[axis] for axis in ("page_size", "index_head_dim", "topk"))
    lengths = [kept + 300, 0, 100]
    table = rng.permutation(len(lengths) * (max(lengths) // size + 1)).reshape(len(lengths), -1)
    keys = rng.standard_normal((table.size, size * width)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.5, 2, (table.size, size)).astype(np.float32)
    cache = np.hstack([keys.view(np.int8), scales.view(np.int8)]).reshape(table.size, size, 1, -1)
    given = {"k_index_cache_fp8": cache, "seq_lens": lengths, "block_table": table}
    inputs = definition.draw(rng, {"batch_size": len(lengths)}, **given)

    pages = inputs["k_index_cache_fp8"].reshape(table.size, -1)
    views = {"page_bytes": pages.view(np.uint8), "page_floats": pages.view(np.float32), "float8": FLOAT8_VALUES}
    dims = {"h": definition.sizes["num_index_heads"], "d": width, "k": kept, "v": len(FLOAT8_VALUES)}
    dims |= {"y": views["page_bytes"].shape[1], "z": views["page_floats"].shape[1]}
    tensors = {"q_index_fp8": "bhd", "weights": "bh", "block_table": page_table(size)}
    page = f"block_table[b,j // {size}]"
    key = f"float8[page_bytes[{page},j % {size} * {width} + d]] * page_floats[{page},{size * width // 4} + j % {size}]"
    slot = f"block_table[b,best[k] // {size}] * {size} + best[k] % {size}"
    operator = expression(
        definition,
        {"j": "offsets", "n": {"typical": 1000}, "m": {"typical": 64}, **dims},
        {**tensors, "page_bytes": {"dims": ["n", "y"], "dtype": "uint8"}, "page_floats": ["n", "z"], "float8": ["v"]},
        [
            f"s[h,j] = sum(d, float8[q_index_fp8[b,h,d]] * ({key}))",
            "score[j] = sum(h, maximum(s[h,j], 0) * weights[b,h])",
            "best[k] = argtopk(j, score[j], k)",
            f"topk_indices[b,k] = where(best[k] < 0, -1, {slot})",
        ],
    )
    arguments = {**as_stored(inputs, tensors), **views, "offsets": offsets_of(inputs["seq_lens"])}
    return Case(operator, inputs, arguments, is_ranking=True)
