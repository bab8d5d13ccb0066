"""The built-in operators of serving: the reference and a kernel, each against plain NumPy."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import scipy.special
from cpus import BACKEND, HOST, TARGETS, as_tuple, assert_close, bundle, inputs, operator
from expressions import expression

from ragtune import load
from tuner.ops import program_of
from tuner.ops.reference import reference

SEEDS = [None, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))]


def assert_gives(op, seed, arrays, *expected):
    program, target = program_of(op), random.Random(seed).choice(TARGETS) if seed else HOST
    kernel = load(bundle(op, target, seed), threads=3)
    weights = {name: arrays[name] for name in kernel.manifest.signature.constants}
    bound = kernel.bind(**weights)(**{name: arrays[name] for name in arrays if name not in weights})
    for tensor, *found, wanted in zip(
        program.results, as_tuple(bound), as_tuple(kernel(**arrays)), expected, strict=True
    ):
        assert_close(reference(program, arrays, tensor.name), wanted, 1e-9)
        for each in found:
            assert each.dtype.name == tensor.dtype
            assert_close(each, wanted, program.tolerance_of(tensor), tensor.name)


def attend(q, k, v, before=None, after=None, softcap=None):
    k, v = (np.repeat(each.astype(float), q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = np.einsum("ihd,jhd->ihj", q.astype(float), k) / np.sqrt(q.shape[2])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    ahead = np.arange(len(k)) - (np.arange(len(q))[:, None, None] + len(k) - len(q))
    seen = (ahead <= (np.inf if after is None else after)) & (-ahead <= (np.inf if before is None else before))
    lse = np.logaddexp.reduce(np.where(seen, scores, -np.inf), 2)
    return np.einsum("ihj,jhd->ihd", np.where(seen, np.exp(scores - lse[..., None]), 0), v), lse


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets)]


PAIRS = {"offsets": [1, 3, 40, 0, 2, 1, 20], "kv_offsets": [700, 0, 90, 5, 16, 1, 7]}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("fields", "plain"),
    [
        ({"page_size": 16, "softcap": 2.0}, {"after": 0, "softcap": 2}),
        pytest.param({"page_size": 1, "window": [300, 9]}, {"before": 300, "after": 0}, marks=pytest.mark.full),
        pytest.param({"page_size": 256, "cache_dtype": "bfloat16"}, {"after": 0}, marks=pytest.mark.full),
        pytest.param({"page_size": 5, "causal": False, "kv_heads": 8}, {}, marks=pytest.mark.full),
    ],
)
def test_paged_attention_reads_each_sequence_through_its_table(fields, plain, seed):
    op = operator("paged_attention", **{"heads": 8, "kv_heads": 2, "head_dim": 16, "lse": True, **fields})
    arrays, parts = inputs(op, PAIRS), []
    table = arrays["block_table"]
    table[table < 0] = 2**40
    for pages, rows, keys in zip(table, spans(arrays["offsets"]), PAIRS["kv_offsets"], strict=True):
        pages = pages[: -(-keys // op.page_size)]
        k, v = (arrays[name][pages].reshape(-1, op.kv_heads, 16)[:keys] for name in ("k_cache", "v_cache"))
        parts.append(attend(arrays["q"][rows], k, v, **plain))
    assert_gives(op, seed, arrays, *map(np.concatenate, zip(*parts, strict=True)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("window", [[3, 20], pytest.param([0, None], marks=pytest.mark.full)])
def test_a_window_has_two_sides_and_neither_counts_the_query(window, seed):
    op = operator("attention", heads=2, head_dim=16, window=window, lse=True)
    arrays = inputs(op, [70, 0, 1, 9])
    parts = [attend(*(arrays[name][rows] for name in "qkv"), *window) for rows in spans(arrays["offsets"])]
    assert_gives(op, seed, arrays, *map(np.concatenate, zip(*parts, strict=True)))


def test_an_epilogue_may_use_the_lse_of_its_own_softmax():
    compute = ["s[i,h,j] = sum(d, q[i,h,d] * k[j,h,d]) / 4", "lse[i,h] = logsumexp(j, s[i,h,j])"]
    compute.append("out[i,h,d] = sum(j, softmax(j, s[i,h,j]) * v[j,h,d]) * sigmoid(lse[i,h] - sink[h])")
    dims = {"i": "offsets", "j": "offsets", "h": 2, "d": 16}
    op = expression(dims, {"q": "ihd", "k": "jhd", "v": "jhd", "sink": "h"}, *compute)
    arrays = inputs(op, [40])
    out, lse = attend(arrays["q"], arrays["k"], arrays["v"])
    assert_gives(op, None, arrays, out * scipy.special.expit(lse - arrays["sink"])[..., None])


def test_lse_takes_no_second_pass_over_the_keys():
    op = operator("paged_attention", heads=8, kv_heads=2, head_dim=16, page_size=16, lse=True)
    plain = op.model_copy(update={"lse": False})
    texts = [BACKEND.describe(each, BACKEND.space(each, HOST, 1).default, HOST) for each in (op, plain)]
    assert texts[0].count("k_cache[") == texts[1].count("k_cache[")


def dequantised(op, arrays, name, scales):
    weight = arrays[name].astype(float)
    return weight * np.repeat(arrays[scales], op.group_size, -1) if op.weights else weight


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "fields",
    [
        {"experts": 70, "top_k": 3},
        {"experts": 4, "top_k": 4, "normalize": False, "weights": "int4", "group_size": 16},
        pytest.param({"experts": 5, "top_k": 1, "weights": "int8", "group_size": 8}, marks=pytest.mark.full),
        pytest.param({"experts": 8, "top_k": 2, "dtype": "bfloat16"}, marks=pytest.mark.full),
    ],
)
def test_moe_mixes_each_tokens_best_experts(fields, seed):
    op = operator("moe", features=32, hidden=48, **fields)
    arrays = inputs(op, [3, 0, 250, 1])
    arrays["router_logits"][:, 1] += 3
    arrays["router_logits"][0] = 0
    gate, up, down = (dequantised(op, arrays, name, f"{name}_scales") for name in ("gate", "up", "down"))
    expected = np.zeros(arrays["x"].shape)
    for row, x, logits in zip(expected, arrays["x"].astype(float), arrays["router_logits"].astype(float), strict=True):
        shares, chosen = scipy.special.softmax(logits), np.argsort(-logits, kind="stable")[: op.top_k]
        for e in chosen:
            hidden = gate[e] @ x * scipy.special.expit(gate[e] @ x) * (up[e] @ x)
            row += down[e] @ hidden * shares[e] / (shares[chosen].sum() if op.normalize else 1)
    assert_gives(op, seed, arrays, expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", ["float32", "int8", pytest.param("bfloat16", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("weights", "depth", "group"),
    [("int4", 2304, 128), ("int8", 120, 24), pytest.param("int4", 30, 6, marks=pytest.mark.full)],
)
def test_stored_integers_are_scaled_group_by_group(weights, depth, group, precision, seed):
    sizes = {"groups": 6, "in_features": depth, "out_features": 70}
    op = operator("grouped_matmul", **sizes, weights=weights, group_size=group, precision=precision)
    arrays = inputs(op, [1, 0, 7, 16, 3, 61])
    arrays["x"][0], arrays["weight"][0, 0] = 4, arrays["weight"].min()
    weight = dequantised(op, arrays, "weight", "scales")
    parts = [arrays["x"][rows] @ each.T for rows, each in zip(spans(arrays["offsets"]), weight, strict=True)]
    assert_gives(op, seed, arrays, np.concatenate(parts))


def test_bound_int4_weights_take_half_a_byte_each():
    op = operator("linear", in_features=1024, out_features=1024, weights="int4")
    arrays, kernel = inputs(op, [1]), load(bundle(op))
    tracemalloc.start()
    bound = kernel.bind(weight=arrays["weight"], scales=arrays["scales"])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.5 < held / 1024**2 < 0.7
    expected = arrays["x"] @ dequantised(op, arrays, "weight", "scales").T
    assert_close(bound(x=arrays["x"], offsets=[0, 1]), expected, 1e-4)


@pytest.mark.parametrize(("reduce", "weighted"), [("sum", True), ("mean", False), ("max", False), ("min", True)])
def test_embedding_bag_reduces_the_rows_that_each_bag_names(reduce, weighted):
    op = operator("embedding_bag", features=20, rows=50, reduce=reduce, weighted=weighted)
    arrays = inputs(op, [4, 0, 30])
    rows = arrays["table"][arrays["indices"]].astype(float) * (arrays["weights"][:, None] if weighted else 1)
    assert_gives(
        op, None, arrays, np.array([getattr(np, reduce)(rows[:4], 0), [0] * 20, getattr(np, reduce)(rows[4:], 0)])
    )
