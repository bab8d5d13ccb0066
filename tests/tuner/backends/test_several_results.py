"""Programs with several results, a type for each tensor, and scalars: from the IR to a loaded bundle.

No operator asks for these, so each program is built directly and stands in for the expression of its statements.
"""

import cpus
import gpus
import ml_dtypes
import numpy as np
import pytest
from expressions import expression

import ragtune
from tuner.ops import builtin
from tuner.ops.ir import TOLERANCES, Dim, Tensor
from tuner.ops.parser import Result, parse_program
from tuner.ops.reference import reference
from tuner.ops.samples import sample_inputs

SIZES = {"d": 24, "e": 20}
DIMS = [Dim("i", offsets="offsets"), Dim("j", offsets="offsets"), *(Dim(name, size=n) for name, n in SIZES.items())]
LENGTHS = {"offsets": np.array([5, 0, 37, 1])}


def pooled_layer(x, w, scale, offsets):
    y = scale * x @ w.T
    return [np.stack([rows.sum(0) for rows in np.split(y, offsets[1:-1])]), y]


def centred(x, age, offsets):
    mean = (x + 1000).mean(1)
    return [mean, x + 1000 - mean[:, None] + age[:, None] % 3]


def attention_with_weights(x, v, offsets):
    weights, mixed = [], []
    for rows, values in zip(np.split(x, offsets[1:-1]), np.split(v, offsets[1:-1]), strict=True):
        powers = np.exp(0.1 * rows @ rows.T)
        weights.append(powers / powers.sum(1, keepdims=True))
        mixed.append(weights[-1] @ values)
    return [np.concatenate(mixed), np.concatenate([each.ravel() for each in weights])]


CASES = {
    pooled_layer: (
        [Tensor("x", ("i", "d"), "float16"), Tensor("w", ("e", "d"), "bfloat16"), Tensor("scale", ())],
        ["y[i,e] = scale * sum(d, x[i,d] * w[e,d])", "total[b,e] = sum(i, y[i,e])"],
        {"total": "float32", "y": "bfloat16"},
    ),
    # A mean near 1000 is off by up to 2 in bfloat16, which the second result must not see.
    centred: (
        [Tensor("x", ("i", "d")), Tensor("age", ("i",), "int64")],
        ["m[i] = mean(d, x[i,d] + 1000)", "y[i,d] = x[i,d] + 1000 - m[i] + age[i] % 3"],
        {"m": "bfloat16", "y": "float16"},
    ),
    attention_with_weights: (
        [Tensor("x", ("i", "d"), "bfloat16"), Tensor("v", ("j", "e"))],
        ["p[i,j] = softmax(j, 0.1 * sum(d, x[i,d] * x[j,d]))", "y[i,e] = sum(j, p[i,j] * v[j,e])"],
        {"y": "float32", "p": "float16"},
    ),
}


@pytest.fixture(params=CASES, ids=lambda plain: plain.__name__)
def case(request):
    inputs, compute, results = CASES[request.param]
    program = parse_program(DIMS, inputs, compute, results={n: Result(t) for n, t in results.items()})
    arrays = sample_inputs(program, LENGTHS)
    wide = {name: array if array.dtype.kind == "i" else array.astype(np.float64) for name, array in arrays.items()}
    return program, compute, arrays, request.param(**wide)


def test_the_reference_gives_each_result_unrounded(case):
    program, _, arrays, expected = case
    for name, values in zip(program.outputs, expected, strict=True):
        np.testing.assert_allclose(reference(program, arrays, name), values, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_call_returns_each_result_in_its_own_type(case, device, monkeypatch):
    program, compute, arrays, expected = case
    dims = {"i": "offsets", "j": "offsets", **SIZES}
    operator = expression(dims, {tensor.name: list(tensor.dims) for tensor in program.inputs}, *compute)
    monkeypatch.setattr(builtin, "expression_program", lambda _: program)
    bundle = cpus.bundle(operator) if device == "cpu" else gpus.bundle(operator, device)

    results = ragtune.load(bundle, device=device)(**arrays)

    for tensor, found, values in zip(program.results, results, expected, strict=True):
        assert found.dtype == np.dtype(ml_dtypes.bfloat16 if tensor.dtype == "bfloat16" else tensor.dtype)
        bound = TOLERANCES[tensor.dtype] * np.abs(values).max()
        np.testing.assert_allclose(found.astype(np.float64), values, rtol=0, atol=bound)
