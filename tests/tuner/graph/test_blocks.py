"""The shared blocks, in NumPy's evaluation and as compiled kernels, against their definitions written out plainly."""

import tracemalloc

import cpus
import numpy as np
import pytest
from graphs import model_bundle, offsets_of

from ragtune import InputError, load
from tuner.graph import blocks
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType

LENGTHS = [5, 0, 1, 150, 0, 19]
OFFSETS, POSITIONS = offsets_of(LENGTHS), np.concatenate([np.arange(length) for length in LENGTHS])
HEADS, SIZE = 4, 12
full = pytest.mark.full


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def built(write, **inputs):
    b = Builder()
    names = [b.input(name, TensorType((TOKENS, *x.shape[1:]), x.dtype.name)) for name, x in inputs.items()]
    return b.finish(write(b, *names))


def assert_gives(write, expected, offsets=OFFSETS, **inputs):
    graph = built(write, **inputs)
    model = load(model_bundle(graph), threads=2)
    compiled = dict(zip(model.outputs, model(**inputs, offsets=offsets, output=model.outputs), strict=True))
    single = evaluate(graph, inputs, offsets, floats=np.float32)
    assert {values.dtype.name for values in single.values()} == {"float32"}
    for found in (compiled, single, evaluate(graph, inputs, offsets)):
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=0, atol=2e-5, err_msg=name)
    return model


def test_norms():
    x, weight = normal(OFFSETS[-1], HEADS * SIZE), normal(HEADS * SIZE)
    heads = x.reshape(-1, HEADS, SIZE)
    expected = {
        "whole": x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1) * weight,
        "heads": np.tanh(heads / np.sqrt((heads**2).mean(2, keepdims=True) + 0.1) * weight[:SIZE]).reshape(x.shape),
        "no bias": (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1) * weight,
    }

    def write(b, x):
        return {
            "whole": blocks.rms_norm(b, x, weight, 0.1),
            "heads": b.add("tanh", blocks.rms_norm(b, x, weight[:SIZE], 0.1, HEADS)),
            "no bias": blocks.layer_norm(b, x, weight, None, 0.1),
        }

    assert_gives(write, expected, x=x)


@pytest.mark.parametrize(
    ("pairs", "interleaved"),
    [(6, False), *(pytest.param(*each, marks=full) for each in [(3, True), (2, False)])],
)
def test_rotary_turns_pairs_by_angles_rounded_to_float32_at_any_length(pairs, interleaved):
    lengths, frequencies = [3, 0, 1, 70_000], np.float32(100.0 ** -np.linspace(0.01, 1, pairs))
    x = normal(sum(lengths), 3 + 2 * SIZE)
    angles = np.concatenate([np.arange(n, dtype=np.float32) for n in lengths])[:, None, None] * frequencies
    expected = x[:, 3:].reshape(-1, 2, SIZE).astype(np.float64)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (expected[..., first] + 1j * expected[..., second]) * 1.25 * np.exp(1j * angles.astype(np.float64))
    expected[..., first], expected[..., second] = turned.real, turned.imag

    def write(b, x):
        part = b.add("slice", x, axis=1, start=3, stop=3 + 2 * SIZE)
        return {"y": blocks.rotary(b, part, blocks.rotary_angles(b, frequencies, 1.25), 2, interleaved)}

    model = assert_gives(write, {"y": expected.reshape(len(x), -1)}, offsets_of(lengths), x=x)
    assert model.steps.max_length is None


def plain_attention(q, k, v, hidden, *, causal=False, window=None, softcap=None, bias=None, relative=None, **_):
    """One query and one head at a time."""
    result, group = np.zeros((len(q), HEADS, SIZE)), q.shape[1] // k.shape[1]
    q, k, v = (x.astype(np.float64).reshape(len(x), -1, SIZE) for x in (q, k, v))
    sequence = np.repeat(np.arange(len(LENGTHS)), LENGTHS)

    def by_distance(table, distance):
        return table[np.clip(distance + len(table) // 2, 0, len(table) - 1)]

    for i, h in np.ndindex(len(q), HEADS):
        j = np.flatnonzero((sequence == sequence[i]) & (hidden == 0))
        j = j[j <= i] if causal else j
        j = j[(j >= i - window[0]) & (j <= i + window[1])] if window else j
        keys, own = k[j, h // group], slice(h * SIZE, (h + 1) * SIZE)
        scores = keys @ q[i, h]
        if relative and relative.keys is not None:
            scores += relative.keys[by_distance(relative.buckets, i - j), own] @ q[i, h]
        if relative and relative.queries is not None:
            scores += (relative.queries[by_distance(relative.buckets, i - j), own] * keys).sum(1)
        scores = softcap * np.tanh(scores * 0.2 / softcap) if softcap else scores * 0.2
        weights = np.exp(scores if bias is None else scores + by_distance(bias[h], i - j))
        result[i, h] = weights @ v[j, h // group] / (weights.sum() or 1)
    return result.reshape(len(q), -1)


BUCKETS, TABLES = np.array([0, 0, 1, 2, 3, 4, 6, 5, 5]), normal(2, 7, HEADS * SIZE)
SETTINGS = {
    "grouped causal window": {"kv_heads": 2, "causal": True, "window": (7, 3), "softcap": 1.5},
    "relative": {"relative": blocks.Relative(BUCKETS, *TABLES), "bias": normal(HEADS, 11), "keys": "hidden"},
    "window": {"window": (3, 20), "kv_heads": 1},
    "itself alone, or nothing": {"window": (0, 0), "keys": "hidden"},
    "bias": {"bias": normal(HEADS, 41), "causal": True},
    "position to content": {"relative": blocks.Relative(BUCKETS, None, TABLES[1]), "kv_heads": 2},
}


@pytest.mark.parametrize("name", [*list(SETTINGS)[:1], *(pytest.param(n, marks=full) for n in list(SETTINGS)[1:])])
def test_attention_of_every_token_and_of_the_first_or_last_alone(name):
    settings = SETTINGS[name]
    q, (k, v) = normal(OFFSETS[-1], HEADS * SIZE), normal(2, OFFSETS[-1], settings.get("kv_heads", HEADS) * SIZE)
    hidden = (POSITIONS % 3 == 1) * 7 * ("keys" in settings)
    every, is_real = plain_attention(q, k, v, hidden, **settings), np.array(LENGTHS)[:, None] > 0

    def write(b, q, k, v, hidden):
        mixed = blocks.attention(b, q, k, v, heads=HEADS, scale=0.2, **settings)
        return {"every": mixed, **{how: b.add("pool", mixed, how=how) for how in ("first", "last")}}

    expected = {"every": every, "first": every[OFFSETS[:-1]] * is_real, "last": every[OFFSETS[1:] - 1] * is_real}
    model = assert_gives(write, expected, q=q, k=k, v=v, hidden=hidden)
    assert model.steps.max_length is None
    pooled = model.steps.calls_for([model.steps.outputs["first"], model.steps.outputs["last"]])
    assert model.steps.outputs["every"] not in {model.steps.calls[number].output for number in pooled}


def test_a_window_is_an_online_softmax_that_skips_blocks():
    def write(b, x):
        return {"y": blocks.attention(b, x, x, x, heads=2, scale=1, window=(64, 64))}

    (kernel,) = compile_graph(built(write, x=normal(1, 128))).kernels
    assert "online softmax" in cpus.BACKEND.describe(kernel, cpus.schedule_for(kernel), cpus.HOST)
    (work,) = cpus.BACKEND.work(kernel, cpus.schedule_for(kernel), cpus.HOST, [{"offsets": np.array([8192])}])
    assert work.computed < 1.5 * (8192 * 129 * 128 * 2)


def test_numpy_attends_over_a_long_sequence_in_little_memory():
    x = normal(4096, 8)
    graph = built(lambda b, x: {"y": blocks.attention(b, x, x, x, heads=2, scale=1)}, x=x)
    tracemalloc.start()
    evaluate(graph, {"x": x}, [0, len(x)], floats=np.float32)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(x) ** 2 * 2


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda b, x: blocks.attention(b, x, x, x, heads=4, kv_heads=3, scale=1), "4 heads cannot share the keys of 3"),
        (lambda b, x: blocks.attention(b, x, x, x, heads=4, kv_heads=2, scale=1), "not the queries, keys and values"),
        (lambda b, x: blocks.attention(b, x, x, x, heads=4, scale=1, window=(-1, 2)), r"cannot be \(-1, 2\)"),
        (lambda b, x: blocks.attention(b, x, x, x, heads=4, scale=1, bias=normal(4, 6)), r"must be \[4, 2n - 1\]"),
        (
            lambda b, x: blocks.attention(b, x, x, x, heads=4, scale=1, relative=blocks.Relative(BUCKETS + 1, *TABLES)),
            "buckets 1 to 7, but their table has 7 rows",
        ),
        (lambda b, x: blocks.rotary(b, x, blocks.rotary_angles(b, np.ones(7)), 4), "pairs in heads of 12"),
        (lambda b, x: blocks.rms_norm(b, x, np.ones(48), 0.1, 4), "divided among 4 heads"),
        (lambda b, x: blocks.rms_norm(b, x, np.ones(48), 0.1, 5), "not 5 heads side by side"),
    ],
)
def test_sizes_that_do_not_fit_are_named(write, message):
    with pytest.raises(InputError, match=message):
        built(write, x=normal(1, HEADS * SIZE))
