"""Windows, biases and positions of ONNX files, on sequences longer than the samples that they are recognised on."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from graphs import model_bundle, offsets_of
from models import upload_of
from padded import HEADS, WIDTH, Padded

from ragtune import load
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.frontends import import_model
from tuner.graph.padding.batches import LONGEST
from tuner.graph.passes import run_passes
from tuner.graph.passes.padding import remove_padding

LENGTHS = np.array([LONGEST + 300, 1, 0, 70])
SLOPES = np.array([0.05, 0.001]).reshape(HEADS, 1, 1)
TABLE = np.random.default_rng(0).normal(size=(HEADS, 41))
FREQUENCIES = 100.0 ** -np.linspace(0.01, 1, 4)


def original(path, name, packed, mask="mask"):
    """Each output, from one sequence at a time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    sequences = [rows[None] for rows in np.split(packed, np.cumsum(LENGTHS)[:-1]) if len(rows)]
    results = [session.run(None, {name: rows, mask: np.ones(rows.shape[:2], np.int64)}) for rows in sequences]
    return [np.vstack([each[0] for each in output]) for output in zip(*results, strict=True)]


def attention(change):
    def build(m, x, mask):
        distance = m.Sub(m.Unsqueeze(m.positions(x), [1]), m.positions(x))
        return m.attention(x, lambda scores: m.Add(change(m, distance, scores), m.key_mask(mask)))

    return build


def between(m, distance, low, high):
    return m.And(m.GreaterOrEqual(distance, low), m.LessOrEqual(distance, high))


def by_table(m, distance):
    return m.Gather(TABLE, m.Add(m.Clip(distance, -20, 20), 20), axis=1)


def angles(m, x, frequencies):
    return m.Mul(m.Unsqueeze(m.floats(m.positions(x)), [1]), frequencies)


def rotated(m, x, mask):
    angle = m.Unsqueeze(angles(m, x, np.tile(FREQUENCIES, 2)), [1])
    q = m.Reshape(m.dense(x), [0, 0, HEADS, -1])
    swapped = m.Concat(m.Neg(m.Slice(q, [4], [8], [3])), m.Slice(q, [0], [4], [3]), axis=3)
    return m.Reshape(m.Add(m.Mul(q, m.Mul(m.Cos(angle), 1.2)), m.Mul(swapped, m.Mul(m.Sin(angle), 1.2))), [0, 0, -1])


def sinusoids(m, x, mask):
    angle = angles(m, x, 10000.0 ** -np.linspace(0, 1, WIDTH // 2))
    return m.Add(x, m.Concat(m.Sin(angle), m.Cos(angle), axis=1))


def own_table(m, x, mask):
    return m.Add(x, m.Slice(m.weight(3000, WIDTH), [0], m.Shape(x, start=1, end=2), [0]))


# How each is written, the longest sequence that its bundle takes, and attributes of its attention.
CASES = {
    "window": (attention(lambda m, d, s: m.Where(between(m, d, -3, 64), s, -1e9)), None, {"window": (64, 3)}),
    "causal window": (
        attention(lambda m, d, s: m.Where(between(m, d, 0, 1500), s, -np.inf)),
        None,
        {"window": (1500, 0), "causal": True},
    ),
    "alibi": (attention(lambda m, d, s: m.Sub(s, m.Mul(m.floats(m.Abs(d)), SLOPES))), None, {"clamped": True}),
    "slopes after a table": (
        attention(lambda m, d, s: m.Sub(m.Add(s, by_table(m, d)), m.Mul(m.Relu(m.floats(d)), SLOPES))),
        None,
        {"extras": ("bias", "slopes")},
    ),
    "clamped table": (attention(lambda m, d, s: m.Add(s, by_table(m, d))), None, {"extras": ("bias",)}),
    "table in a window": (
        attention(lambda m, d, s: m.Where(between(m, d, -9, 30), m.Add(s, by_table(m, d)), -1e9)),
        None,
        {"window": (30, 9)},
    ),
    "logarithm": (attention(lambda m, d, s: m.Sub(s, m.Log(m.Add(m.floats(m.Abs(d)), 1.0)))), LONGEST, {}),
    "every seventh": (attention(lambda m, d, s: m.Where(m.Equal(m.Mod(d, 7), 0), s, -1e9)), LONGEST, {}),
    "window wider than the samples": (attention(lambda m, d, s: m.Where(m.Less(d, 4096), s, -1e9)), 4096, {}),
    "rotary": (rotated, None, {}),
    "sinusoids": (sinusoids, None, {}),
    "own table": (own_table, 3000, {}),
    "root of the position": (lambda m, x, mask: m.Add(x, m.Sqrt(angles(m, x, [1e-3]))), 1 << 16, {}),
}
USUAL = ("window", "alibi", "rotary", "own table")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.full) for name in CASES]
)
def test_a_bundle_is_right_past_the_samples_or_refuses_to_go_there(name, tmp_path):
    (build, longest, attrs), m = CASES[name], Padded()
    path = m.save(tmp_path / "model.onnx", y=build(m, m.input("x", "float32", WIDTH), m.input("mask", "int64")))
    graph = remove_padding(import_model(path).graph)
    assert compile_graph(graph).steps.max_length == longest
    for node in (node for node in graph.nodes if node.op == "attention"):
        assert attrs.items() <= node.attrs.items()
        assert len(node.inputs) == 3 or name not in ("window", "causal window")
    if longest == LONGEST:
        return
    x, offsets = np.random.default_rng(0).standard_normal((LENGTHS.sum(), WIDTH), np.float32), offsets_of(LENGTHS)
    (expected,) = original(path, "x", x)
    np.testing.assert_allclose(evaluate(graph, {"x": x}, offsets)["y"], expected, rtol=0, atol=2e-5)
    np.testing.assert_allclose(load(model_bundle(graph))(x=x, offsets=offsets), expected, rtol=0, atol=2e-5)


EXPORTS = ("modernbert_script17", "qwen3_dynamo")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    command = [sys.executable, "-m", "tests.support.make_long_exports", folder, *EXPORTS]
    child = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-4000:]
    return folder


@pytest.mark.full
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_with_rotary_positions_takes_any_length(exports, name, tmp_path):
    path, offsets = exports / name / "model.onnx", offsets_of(LENGTHS)
    graph = remove_padding(import_model(upload_of(path, tmp_path)).graph)
    nodes = [node for node in graph.nodes if node.op == "attention"]
    assert [len(node.inputs) for node in nodes] == [3, 3]
    if name.startswith("modernbert"):
        assert [node.attrs.get("window") for node in nodes] == [None, (64, 64)]
    else:
        assert [(node.attrs["causal"], node.attrs["kv_heads"]) for node in nodes] == [(True, 2)] * 2
    assert [node.op for node in graph.nodes].count("rotary") == 4

    # Four products a layer. In the last, the first token's output has only that of keys and values over all tokens.
    fused = run_passes(graph, until="prune")
    needing = fused.outputs_needing()
    products = [node.name for node in fused.nodes if node.op == "linear" and fused.types[node.name].rows == "T"]
    assert sum("first" in needing[each] for each in products) == 5

    ids = np.random.default_rng(0).integers(3, 50, LENGTHS.sum())
    hidden, first = original(path, "input_ids", ids, "attention_mask")
    if name.endswith("script17"):
        model = load(model_bundle(graph))
        assert model.steps.max_length is None
        found = model(input_ids=ids, offsets=offsets, output=model.outputs)
    else:
        found = list(evaluate(fused, {"input_ids": ids}, offsets).values())
    np.testing.assert_allclose(found[0], hidden, rtol=0, atol=1e-4)
    np.testing.assert_allclose(found[1], np.insert(first, 2, 0, axis=0), rtol=0, atol=1e-4)
