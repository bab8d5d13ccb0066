"""Each example of docs/serving.md computes what the page says, by plain NumPy that knows nothing of expressions."""

import json
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cpus import bundle, operator

from ragtune import load

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def kernel_of(name, dims=None, **fields):
    """With some sizes made smaller."""
    given = json.loads((EXAMPLES / f"{name}.json").read_text())["operator"] | fields
    if dims:
        given["dims"] |= dims
    return load(bundle(operator(**given)))


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=tolerance * np.abs(expected).max())


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def paged_batch(queries, keys, page_size, rng):
    """Its arguments, the size of its pool, and for each query the slots that it sees."""
    table, free = np.full((len(keys), max(keys) // page_size + 2), -1), list(rng.permutation(24))
    seen = []
    for row, new, length in zip(table, queries, keys, strict=True):
        slots = []
        for at in range(-(-length // page_size)):
            row[at] = free.pop()
            slots += range(row[at] * page_size, (row[at] + 1) * page_size)
        seen += [slots[: position + 1] for position in range(length - new, length)]
    return {"block_table": table, "offsets": np.cumsum([0, *queries]), "kv_offsets": np.cumsum([0, *keys])}, 24, seen


@pytest.mark.parametrize(("name", "queries"), [("paged_decoding", [1, 1, 1]), ("paged_prefill", [20, 16, 1])])
def test_a_query_attends_to_its_pages_up_to_its_own_key(name, queries, normal, rng):
    batch, pages, seen = paged_batch(queries, [70, 16, 3], 16, rng)
    q = normal(len(seen), 4, 32)
    k, v = normal(2, pages, 16, 2, 32).astype(ml_dtypes.bfloat16)
    found = kernel_of(name, heads=4, kv_heads=2, head_dim=32)(q=q, k_cache=k, v_cache=v, **batch)

    keys, values = (cache.astype(float).reshape(-1, 2, 32).repeat(2, axis=1) for cache in (k, v))
    scores = [np.einsum("hd,jhd->hj", query, keys[slots]) / np.sqrt(32) for query, slots in zip(q, seen, strict=True)]
    out = [np.einsum("hj,jhd->hd", softmax(each), values[slots]) for each, slots in zip(scores, seen, strict=True)]
    if name == "paged_prefill":
        found, lse = found
        assert_close(lse, np.array([np.log(np.exp(each).sum(-1)) for each in scores]))
    assert_close(found, np.array(out))


def test_latent_attention_takes_its_values_from_the_start_of_the_keys(normal, rng):
    batch, pages, seen = paged_batch([1, 20, 2], [150, 64, 3], 64, rng)
    q, cache = normal(len(seen), 3, 48), normal(pages, 64, 48)
    found = kernel_of("latent_attention", {"h": 3, "c": 48, "d": 32})(q=q, cache=cache, scale=0.2, **batch)
    rows = cache.reshape(-1, 48).astype(float)
    out = [softmax(0.2 * query @ rows[slots].T) @ rows[slots, :32] for query, slots in zip(q, seen, strict=True)]
    assert_close(found, np.array(out))


def test_rotary_positions_turn_queries_and_keys_and_fill_only_their_slots(normal):
    q, k, v = normal(4, 3, 128), normal(4, 2, 128), normal(4, 2, 128)
    position, slot = np.array([0, 1, 77, 300]), np.array([5, -1, 0, 9])
    before = normal(2, 10, 2, 128).astype(ml_dtypes.bfloat16)
    rotated, caches = np.empty_like(q), before.copy()
    kernel = kernel_of("rotary_cache_write", {"h": 3, "g": 2})
    kernel(q=q, k=k, v=v, position=position, slot=slot, offsets=[0, 3, 4], out=(rotated, *caches))

    def turned(x):
        angles = position[:, None, None] / 10000 ** (np.arange(0, 128, 2) / 128)
        pairs = (x[..., :64] + 1j * x[..., 64:]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    expected, kept = before.astype(float), slot >= 0
    expected[0, slot[kept]], expected[1, slot[kept]] = turned(k)[kept], v[kept]
    assert_close(rotated, turned(q))
    assert_close(caches, expected, 2**-8)


def test_a_token_gets_the_weighted_sum_of_its_best_experts(normal):
    x, logits = normal(30, 32), normal(30, 32)
    gate, up, down = normal(32, 16, 32) / 4, normal(32, 16, 32), normal(32, 32, 16)
    kernel = kernel_of("mixture_of_experts", features=32, hidden=16).bind(gate=gate, up=up, down=down)
    expected = np.zeros(x.shape)
    for token, scores, row in zip(x, logits, expected, strict=True):
        best = np.argsort(-scores)[:4]
        for expert, share in zip(best, softmax(scores[best]), strict=True):
            row += share * (down[expert] @ (silu(gate[expert] @ token) * (up[expert] @ token)))
    assert_close(kernel(x=x, router_logits=logits, offsets=[0, 1, 30]), expected)


def test_int4_weights_have_a_scale_for_each_group(normal, rng):
    x, weight, scales = normal(3, 256), rng.integers(-8, 8, (40, 256), np.int8), normal(40, 2)
    kernel = kernel_of("int4_linear", in_features=256, out_features=40).bind(weight=weight, scales=scales)
    assert_close(kernel(x=x, offsets=[0, 3]), x @ (weight * scales.repeat(128, axis=1).astype(float)).T)


def test_a_request_gets_its_own_adapter_or_none(normal):
    x, base, down, up = normal(20, 32), normal(20, 24), normal(3, 16, 32), normal(3, 24, 16)
    offsets, adapter = [0, 1, 9, 10, 20], np.array([2, -1, -1, 0])
    kernel = kernel_of("request_adapters", {"k": 32, "n": 24}).bind_view(down=down, up=up)
    expected = base.astype(float)
    for (start, end), chosen in zip(pairwise(offsets), adapter, strict=True):
        if chosen >= 0:
            expected[start:end] += x[start:end] @ (up[chosen] @ down[chosen]).T
    assert_close(kernel(x=x, base=base, adapter=adapter, offsets=offsets), expected)


def test_hstu_tells_apart_timestamps_that_float32_cannot(normal, rng):
    (q, k, v), time_bias, position_bias = normal(3, 40, 2, 16) / 2, normal(128), normal(1024)
    offsets, time = [0, 35, 35, 40], 1_700_000_000_000 + np.cumsum(rng.integers(0, 12, 40))
    kernel = kernel_of("hstu", {"h": 2, "d": 16, "e": 16}).bind(time_bias=time_bias, position_bias=position_bias)
    expected = np.zeros(v.shape)
    for start, end in pairwise(offsets):
        for now in range(start, end):
            for then in range(start, now + 1):
                bias = time_bias[int(np.log(max(time[now] - time[then], 1)) / 0.301)] + position_bias[now - then]
                expected[now] += silu((q[now] * k[then]).sum(-1, keepdims=True) + bias) * v[then] / 1024
    assert_close(kernel(q=q, k=k, v=v, time=time, offsets=offsets), expected)


def test_a_bag_sums_the_rows_that_the_table_holds_at_the_call(normal, rng):
    table, indices, offsets = normal(50, 64), rng.integers(50, size=30), [0, 4, 4, 30]
    kernel = kernel_of("embedding_bag").bind_view(table=table)
    table[indices[0]] = 7
    expected = np.array([table[indices[start:end]].sum(0) for start, end in pairwise(offsets)])
    assert_close(kernel(indices=indices, offsets=offsets), expected)


def test_graph_attention_weighs_the_edges_into_each_node(normal, rng):
    x, (source_score, target_score) = normal(6, 4, 32), normal(2, 6, 4)
    offsets, source = np.cumsum([0, 3, 0, 1, 40, 2, 5]), rng.integers(6, size=51)
    expected = np.zeros(x.shape)
    for node, (start, end) in enumerate(pairwise(offsets)):
        if end > start:
            scores = (source_score[source[start:end]] + target_score[node]).T
            weights = softmax(np.where(scores > 0, scores, 0.2 * scores))
            expected[node] = np.einsum("he,ehd->hd", weights, x[source[start:end]])
    kernel = kernel_of("graph_attention")
    found = kernel(x=x, source_score=source_score, target_score=target_score, source=source, offsets=offsets)
    assert_close(found, expected)


def test_scatter_add_sums_the_messages_of_each_target(normal, rng):
    message, target, expected = normal(100, 64), rng.integers(9, size=100), np.zeros((12, 64))
    np.add.at(expected, target, message)
    assert_close(kernel_of("scatter_add")(message=message, target=target, n=12, offsets=[0, 100]), expected)


def test_top_k_takes_the_first_of_equals_and_pads_a_short_segment(rng):
    score, offsets = rng.integers(-40, 40, 203).astype(np.float32), [0, 200, 200, 203]
    best, place = kernel_of("segment_topk")(score=score, offsets=offsets)
    for row, (start, end) in enumerate(pairwise(offsets)):
        order = np.argsort(-score[start:end], kind="stable")[:8]
        assert place[row].tolist() == [*order, *[-1] * (8 - len(order))]
        assert best[row].tolist() == [*score[start + order], *[0] * (8 - len(order))]
