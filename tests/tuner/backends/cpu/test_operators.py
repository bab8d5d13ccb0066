import math
import random
import tracemalloc

import numpy as np
import pytest
from cpus import BACKEND, HOST, TARGETS, assert_matches, bundle, check, inputs, operator, schedule_for

from ragtune import load
from tuner.ops import program_of
from tuner.ops.reference import reference_rows

PLAIN = operator("attention", heads=2, head_dim=64)
CAUSAL = operator("attention", heads=4, kv_heads=2, head_dim=23, causal=True)
LINEAR = operator("linear", in_features=70, out_features=83, bias=True, activation="gelu")
EDGES = [[], [0, 0, 0], [0, 1, 0, 1], [5, 0]]


def name(value):
    return getattr(value, "isa", None) or getattr(value, "kind", None)


@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize("op", [PLAIN, CAUSAL, LINEAR], ids=name)
def test_default_schedules_match_at_every_edge(op, target):
    edges = BACKEND.edge_lengths(op, schedule_for(op, target), target)
    check(op, bundle(op, target), [*EDGES, edges, [1280]])


@pytest.mark.parametrize("target", TARGETS, ids=name)
def test_grouped_matmul_takes_skewed_and_empty_groups(target):
    op = operator("grouped_matmul", groups=4, in_features=600, out_features=50)
    check(op, bundle(op, target), [[0, 0, 0, 0], [0, 1, 0, 1], [400, 0, 7, 13]])


@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize(
    "precision", ["float32", *(pytest.param(p, marks=pytest.mark.full) for p in ("bfloat16", "int8"))]
)
def test_vgemm_copies_whole_panels_and_a_last_short_one(precision, target):
    op, widths = operator("vgemm", precision=precision), [0, 1, 7, 8, 9, 63, 64, 65, 128, 200, 600]
    depths = [3, 0, 1, 2, 5, 17, 64, 33, 513, 4, 7]
    check(op, bundle(op, target), [{"m_offsets": [7] * len(widths), "n_offsets": widths, "k_offsets": depths}])


def random_operator(rng):
    def size():
        return rng.choice([1, 2, 3, 5, 15, 16, 17, 33, 64, 100, 129, 300])

    match rng.randrange(3):
        case 0:
            shared = rng.randint(1, 2)
            fields = {"heads": shared * rng.randint(1, 3), "kv_heads": shared, "causal": rng.random() < 0.5}
            return operator("attention", head_dim=size(), scale=rng.choice([None, 0.3, -0.1, 0.0]), **fields)
        case 1:
            activation = rng.choice(["none", "relu", "gelu", "gelu_tanh", "silu"])
            fields = {"bias": rng.random() < 0.5, "activation": activation}
            return operator("linear", in_features=size() * rng.choice([1, 9]), out_features=size(), **fields)
    return operator("grouped_matmul", groups=5, in_features=size(), out_features=size())


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 100))])
def test_any_schedule_matches_for_any_sizes(seed):
    rng = random.Random(seed)
    op, target = random_operator(rng), rng.choice([HOST, *TARGETS])
    edges = BACKEND.edge_lengths(op, schedule_for(op, target, seed), target)
    check(op, bundle(op, target, seed), [[rng.choice([0, 1, *edges]) for _ in range(5)] for _ in range(2)])


@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize("op", [PLAIN, CAUSAL], ids=["plain", "causal"])
@pytest.mark.parametrize("size", [1e4, 1e15])
def test_large_scores_do_not_overflow(op, target, size):
    arrays = inputs(op, [150, 9])
    arrays["q"] *= size
    arrays["k"] *= size
    assert_matches(op, load(bundle(op, target))(**arrays), arrays)


@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("op", "where"), [*((op, each) for op in (PLAIN, CAUSAL) for each in "qkv"), (LINEAR, "x")])
def test_nan_stays_in_its_own_sequence_and_out_of_earlier_rows(op, where, poison, target):
    kernel, arrays = load(bundle(op, target)), inputs(op, [7, 120, 5])
    clean = kernel(**arrays)
    for row in (7, 8, 22, 23, 24, 71, 103, 126):
        poisoned = {**arrays, where: arrays[where].copy()}
        poisoned[where][row] = poison
        result = kernel(**poisoned)
        reached = slice(row, row + 1) if where in "qx" else slice(row if op is CAUSAL else 7, 127)
        assert not np.isfinite(result[reached]).any()
        result[reached] = clean[reached]
        np.testing.assert_array_equal(result, clean)


def test_attention_over_14050_tokens_needs_no_more_scratch_than_over_ten():
    op = operator("attention", heads=1, head_dim=16, causal=True)
    scratch = {}
    for length in (10, 14050):
        kernel, arrays = load(bundle(op), threads=2), inputs(op, [length])
        out = np.empty_like(arrays["q"])
        tracemalloc.start()
        kernel(**arrays, out=out)
        scratch[length] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 10_000 < scratch[14050] < scratch[10] + 10_000
    rows = reference_rows(program_of(op), arrays, work_limit=1e8, edges=[14049])
    np.testing.assert_allclose(out[rows.positions], rows.values, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS, ids=name)
@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gelu", lambda x: 0.5 * x * math.erfc(-x / math.sqrt(2))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("silu", lambda x: x * 0.5 * (1 + math.tanh(x / 2))),
    ],
)
def test_activations_are_accurate_over_the_whole_range(activation, exact, target):
    op = operator("linear", in_features=1, out_features=16, activation=activation)
    x = np.concatenate([np.linspace(-12, 12, 4001), [-1e30, -1e4, -100, 100, 1e4, 1e30]]).astype(np.float32)
    result = load(bundle(op, target))(x=x[:, None], weight=np.ones((16, 1), np.float32), offsets=[0, len(x)])
    np.testing.assert_allclose(result[:, 3], [exact(float(each)) for each in x], rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("fuse_tokens", [False, True])
def test_addresses_are_64_bit(fuse_tokens):
    width, rows = 4096, 2**19 + 8  # the last rows start past element 2**31
    op = operator("linear", in_features=width, out_features=16)
    x = np.zeros((rows, width), np.float32)  # untouched pages share one page of zeros
    tail = inputs(op, [8])
    x[-8:] = tail["x"]
    result = load(bundle(op, fuse_tokens=fuse_tokens))(x=x, weight=tail["weight"], offsets=[0, rows - 8, rows])
    assert not result[:-8].any()
    assert_matches(op, result[-8:], tail)
