import itertools
import math
import tracemalloc

import numpy as np
import pytest

from ragtune.operators import Attention, GroupedMatmul, Linear
from tuner.ops import ir, program_of, reference_terms
from tuner.ops.ir import Dim, Tensor
from tuner.ops.parser import parse_program
from tuner.ops.reference import reference, reference_rows
from tuner.ops.samples import sample_inputs, shape_of

EDGES = [[], [0, 0, 0], [0, 1, 0, 1], [5, 0], [3, 17, 8]]


@pytest.fixture(params=[1 << 21, 7], ids=["whole", "in_blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(reference_terms, "BLOCK_ELEMENTS", request.param)


def inputs_for(program, lengths, **others):
    batch = {name: np.array(values, np.int64) for name, values in {"offsets": lengths, **others}.items()}
    return sample_inputs(program, batch)


def segments(arrays, name, offsets="offsets"):
    at = arrays[offsets]
    return [arrays[name][start:end].astype(np.float64) for start, end in itertools.pairwise(at)]


def plain_attention(arrays, causal, scale):
    rows = []
    for q, k, v in zip(*(segments(arrays, name) for name in "qkv"), strict=True):
        k, v = (array.repeat(q.shape[1] // k.shape[1], axis=1) for array in (k, v))
        for i in range(len(q)):
            end = i + 1 if causal else len(q)
            scores = np.einsum("hd,jhd->hj", q[i], k[:end]) * scale
            weights = np.exp(scores - scores.max(1, keepdims=True))
            rows.append(np.einsum("hj,jhd->hd", weights / weights.sum(1, keepdims=True), v[:end]))
    return np.array(rows).reshape(arrays["q"].shape)


@pytest.mark.parametrize("lengths", EDGES)
@pytest.mark.parametrize(("causal", "kv_heads", "scale"), [(False, 4, 0.5), (True, 2, 0.5), (True, 1, 1e4)])
def test_attention_matches_its_definition(blocks, lengths, causal, kv_heads, scale):
    program = program_of(
        Attention(kind="attention", heads=4, head_dim=3, causal=causal, kv_heads=kv_heads, scale=scale)
    )
    arrays = inputs_for(program, lengths)
    np.testing.assert_allclose(reference(program, arrays), plain_attention(arrays, causal, scale), atol=1e-9)


def test_linear_and_grouped_matmul_match_their_definitions(blocks):
    program = program_of(Linear(kind="linear", in_features=5, out_features=3, bias=True, activation="gelu"))
    arrays = inputs_for(program, [4, 0, 2])
    y = arrays["x"].astype(float) @ arrays["weight"].T + arrays["bias"]
    np.testing.assert_allclose(reference(program, arrays), y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2)

    program = program_of(GroupedMatmul(kind="grouped_matmul", groups=3, in_features=5, out_features=2))
    arrays = inputs_for(program, [4, 0, 2])
    parts = [x @ weight.T for x, weight in zip(segments(arrays, "x"), arrays["weight"], strict=True)]
    np.testing.assert_allclose(reference(program, arrays), np.concatenate(parts))


@pytest.mark.parametrize("name", "kv")
def test_an_excluded_nan_is_never_read(blocks, name):
    program = program_of(Attention(kind="attention", heads=2, head_dim=3, causal=True))
    arrays = inputs_for(program, [6, 2])
    arrays[name][4] = np.nan
    assert np.isnan(reference(program, arrays)).any(axis=(1, 2)).tolist() == [0, 0, 0, 0, 1, 1, 0, 0]


DIMS = [
    Dim("i", offsets="offsets"),
    Dim("j", offsets="offsets"),
    Dim("t", offsets="offsets", upto="i"),
    Dim("e", offsets="others"),
    Dim("d", size=3),
    Dim("c", size=2),
    Dim("n", typical=5),
]
INPUTS = [
    Tensor("x", ("i", "d")),
    Tensor("y", ("e", "d")),
    Tensor("m", ("i", "e")),
    Tensor("side", ("c", "i")),
    Tensor("tri", ("i", "t")),
    Tensor("w", ("c", "d")),
    Tensor("own", ("b", "d")),
    Tensor("table", ("n", "d")),
    Tensor("col", ("e",), "int64", index_into="n"),
    Tensor("row", ("i",), "int64", index_into="j"),
    Tensor("gain", ()),
]
PROGRAMS = [
    ["s[i,e] = sum(d, x[i,d] * y[e,d])", "best[i] = max(e, s[i,e])", "out[b] = sum(i, best[i])"],
    ["out[b,d] = mean(i, x[i,d]) + min(i, x[i,d], i % 2 == 1) + own[b,d] * gain + b"],
    ["out[i,d] = softmax(i, x[i,d])"],
    ["out[i,j] = softmax(j, x[i,0] * x[j,1], j < i and j >= i - 2)"],
    ["out[i,e] = softmax(e, where(e > 1, m[i,e], -inf))"],
    ["out[b,d] = sum(e, table[col[e],d] * y[e,d])"],
    ["out[i,d] = x[row[i],d] + x[i - 1,d] + x[i + 1,(d + 1) % 3] + x[(i + 2) % len(i),d // 2]"],
    ["z[i] = sum(d, abs(x[i,d]))", "out[i] = z[i - 1] + z[row[i]] + sqrt(z[i]) + log(z[len(i) - 1 - i])"],
    ["out[e,c] = sum(i, m[i,e] * side[c,i] * x[i,0] / (2 + i), i != e)"],
    ["out[c,e] = sum(d, w[c,d] * y[e,d]) * (e < 2) - (e == 0) - -(c > 0)"],
    ["out[i,j] = sum(t, tri[i,t] * x[t,0] * x[j,1]) + tri[j,i] + len(t)"],
    ["out[i,t] = sum(j, tri[i,j] * tri[j,t], j >= t)"],
    ["z[i,t] = tri[i,t] + 1", "out[i] = sum(j, z[j,i]) + mean(t, 1) + sum(t, t) + z[i,i]"],
    ["out[i,d] = x[i,d] - mean(d, x[i,d]) + sum(i, 1) + sum(j, sum(e, m[j,e] * y[e,d]), j > i)"],
    ["out[i] = sum(j, softmax(j, tanh(x[j,0]), j <= i) * erf(x[j,1]), j > 0) + mean(e, m[i,e] * y[e,0], e < i)"],
    ["out[i] = maximum(x[i,0], minimum(x[i,1], 0)) + sum(e, exp(y[e,0]), not (i == 1 or i > 3))"],
]


def one_element_at_a_time(program, arrays):
    """The IR's rules, in scalar Python."""
    out, cursors = [], dict.fromkeys((tensor.name for tensor in program.inputs), 0)
    for b in range(len(arrays["offsets"]) - 1):
        data = {}

        def extent(name, at, b=b):
            dim = program.dims[name]
            if dim.upto in at:
                return at[dim.upto] + 1
            return int(np.diff(arrays[dim.offsets])[b]) if dim.offsets else dim.size or dim.typical

        def points(names, at, b=b):
            if not names:
                yield at
                return
            for value in [b] if names[0] == "b" else range(extent(names[0], at)):
                yield from points(names[1:], {**at, names[0]: value})

        def value(expr, at, b=b, data=data):
            match expr:
                case ir.Number():
                    return expr.value
                case ir.Index():
                    return at.get(expr.name, b)
                case ir.Length():
                    return extent(expr.dim, at)
                case ir.Read():
                    return data[expr.tensor].get(tuple(value(part, at) for part in expr.subscripts), 0)
                case ir.Apply():
                    args = [value(arg, at) for arg in expr.args]
                    return float(reference_terms._FUNCTIONS[expr.op](*args))
            scopes = [{**at, expr.index: k} for k in range(extent(expr.index, at))]
            kept = [scope for scope in scopes if expr.condition is None or value(expr.condition, scope)]
            terms = {scope[expr.index]: value(expr.term, scope) for scope in kept}
            if expr.op == "softmax":
                total = sum(map(math.exp, terms.values()))
                return math.exp(terms.get(at[expr.index], -math.inf)) / total if total else 0
            return getattr(np, expr.op)(list(terms.values())) if terms else 0

        for tensor in program.inputs:
            keys = [tuple(at.values()) for at in points(tensor.dims, {})]
            start = 0 if program.layout(tensor) == "shared" else cursors[tensor.name]
            data[tensor.name] = dict(zip(keys, arrays[tensor.name].ravel()[start:].tolist(), strict=False))
            cursors[tensor.name] += len(keys)
        for statement in program.statements:
            scopes = points(statement.target.dims, {})
            data[statement.target.name] = {tuple(at.values()): value(statement.value, at) for at in scopes}
        out += data["out"].values()
    return np.array(out)


@pytest.mark.parametrize("compute", PROGRAMS, ids=lambda compute: compute[-1][:40])
def test_the_whole_language_matches_scalar_python(blocks, compute):
    program = parse_program(DIMS, INPUTS, compute)
    lengths = {"offsets": np.array([5, 0, 1, 3, 6]), "others": np.array([4, 2, 0, 1, 3])}
    arrays = sample_inputs(program, lengths)
    result = reference(program, arrays)
    assert result.shape == shape_of(program, program.result, lengths)
    np.testing.assert_allclose(result.ravel(), one_element_at_a_time(program, arrays), atol=1e-12)

    sample = reference_rows(program, arrays, work_limit=1)
    assert 0 < len(sample.positions) < len(result)
    np.testing.assert_allclose(sample.values, result[sample.positions], atol=1e-12)


def test_a_sample_has_the_ends_and_the_tile_edges_in_bounded_memory():
    program = program_of(Attention(kind="attention", heads=2, head_dim=8, causal=True))
    arrays = inputs_for(program, [3, 14050])
    tracemalloc.start()
    sample = reference_rows(program, arrays, work_limit=2e9, edges=[63, 64, 65])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {0, 2, 3, 3 + 62, 3 + 63, 3 + 64, 14052} < set(sample.positions)
    assert len(sample.positions) < 1000
    assert peak < 150e6
    q, k, v = (arrays[name][3:, 1].astype(float) for name in "qkv")
    weights = np.exp(k @ q[-1] * 8**-0.5)
    np.testing.assert_allclose(sample.values[-1, 1], weights @ v / weights.sum())
