"""Values that normal noise never holds, on every instruction set and on a GPU, against plain NumPy."""

import cpus
import gpus
import numpy as np
import pytest
import scipy.special
from cpus import TARGETS, operator
from expressions import expression

from ragtune import load
from tuner.ops import program_of
from tuner.ops.reference import reference

LOWEST = np.finfo(np.float32).min
ROWS = {"i": "offsets", "d": 24}


@pytest.fixture(
    params=[TARGETS[0], "opencl", *(pytest.param(each, marks=pytest.mark.full) for each in (*TARGETS[1:], "cuda"))],
    ids=lambda place: getattr(place, "isa", place),
)
def run(request):
    def call(op, **arrays):
        place = request.param
        kernel = gpus.kernel(op, place) if isinstance(place, str) else load(cpus.bundle(op, place))
        return kernel(**{n: a.astype(np.float32) if np.asarray(a).dtype.kind == "f" else a for n, a in arrays.items()})

    return call


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pointwise(run, term, x):
    op = expression({"i": "offsets"}, {"x": "i"}, f"out[i] = {term.replace('X', 'x[i]')}")
    return run(op, x=x, offsets=[0, len(x)])


@pytest.mark.parametrize(("name", "exact"), [("tanh", np.tanh), ("erf", scipy.special.erf)])
def test_a_function_that_saturates_never_passes_one(run, name, exact):
    x = np.concatenate([np.linspace(-12, 12, 400_001), [LOWEST, -LOWEST, np.inf, -np.inf]]).astype(np.float32)
    found = pointwise(run, f"{name}(X)", x)
    assert np.abs(found).max() == 1
    np.testing.assert_allclose(found, exact(x.astype(np.float64)), rtol=1e-6)
    assert np.isfinite(pointwise(run, f"log(1 - {name}(X) * {name}(X) + 1e-7)", x)).all()


def test_exp_is_one_at_zero_and_on_the_right_side_of_one_near_it(run):
    x = np.concatenate([[0], np.geomspace(1e-30, 1e-3, 999)]).astype(np.float32)
    above, below = np.split(pointwise(run, "exp(X)", np.concatenate([x, -x])), 2)
    assert above[0] == below[0] == above.min() == below.max() == 1


def test_equal_products_cancel(run):
    assert not pointwise(run, "sqrt(X * 0.3 - 0.3 * X)", 1000 * noise(99)).any()


def test_a_huge_divisor_is_no_zero(run):
    op = expression(ROWS, {"x": "id"}, "out[i,d] = x[i,d] / max(d, abs(x[i,d]))")
    x = np.linspace(-1, 1, 24)[None] * [[3e38], [1], [2e-36]]
    np.testing.assert_allclose(run(op, x=x, offsets=[0, 3]), x / abs(x).max(1, keepdims=True), atol=1e-6)


def normalised(x, axis, eps):
    x = x.astype(np.float64)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def test_layer_norm_of_equal_values_is_zero_and_a_large_mean_costs_nothing(run):
    op, x = operator("layer_norm", features=768), noise(8, 768)
    x[:3] = [[10000.1], [LOWEST], [-0.7]]
    x[3:6] += np.float32([[1e4], [-1e6], [300]])
    x[6, 0], x[7, 5] = 1e6, -1e6
    found = run(op, x=x, weight=np.ones(768), bias=np.zeros(768), offsets=[0, 8])
    assert not found[:3].any()
    np.testing.assert_allclose(found[3:], normalised(x[3:], 1, 1e-5), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("index", "other", "axis"), [("d", "i", 1), ("i", "d", 0)])
@pytest.mark.parametrize("width", [0, 1])
def test_a_norm_that_a_user_writes_is_as_accurate(run, index, other, axis, width):
    op = expression(
        ROWS,
        {"x": "id"},
        f"m[{other}] = mean({index}, x[i,d])",
        f"c[i,d] = x[i,d] - m[{other}]",
        f"out[i,d] = c[i,d] / sqrt(mean({index}, c[i,d] * c[i,d]) + 1e-12)",
    )
    x = np.float32(10000.1) + width * noise(3001, 24)
    np.testing.assert_allclose(run(op, x=x, offsets=[0, 3001]), normalised(x, axis, 1e-12), atol=2e-5)


def test_the_mean_of_masks_is_the_mask(run):
    op, lengths = operator("segment_reduce", features=3, reduce="mean"), np.arange(1, 70)
    found = run(op, x=np.full((lengths.sum(), 3), LOWEST), offsets=[0, *lengths.cumsum()])
    np.testing.assert_allclose(found, LOWEST, rtol=1e-5)


@pytest.mark.parametrize("value", [LOWEST, -LOWEST, -1e30, 1e9])
def test_a_softmax_of_equal_values_is_even(run, value):
    x, offsets = np.full((6, 24), value, np.float32), [0, 4, 6]
    scaled = expression(ROWS, {"x": "id"}, "out[i,d] = softmax(i, 0.3 * x[i,d])")
    for op in (operator("segment_softmax", features=24), scaled):
        np.testing.assert_allclose(run(op, x=x, offsets=offsets)[:, 0], [0.25] * 4 + [0.5] * 2, rtol=1e-6)


@pytest.mark.parametrize("masked", ["{} + where(keep[j] > 0, 0, -3.4028235e38)", "where(keep[j] > 0, {}, lowest)"])
def test_attention_whose_keys_are_all_masked_takes_their_mean(run, masked):
    score = masked.format("0.2 * sum(d, q[i,d] * k[j,d])")
    inputs = {"q": "id", "k": "jd", "v": "je", "keep": "j", "lowest": ""}
    op = expression(ROWS | {"j": "offsets", "e": 24}, inputs, f"out[i,e] = sum(j, softmax(j, {score}) * v[j,e])")
    (q, k, v), keep = noise(3, 205, 24), np.zeros(205)
    keep[-1] = 1
    found = run(op, q=q, k=k, v=v, keep=keep, lowest=np.array(LOWEST), offsets=[0, 200, 205])
    np.testing.assert_allclose(found, [v[:200].mean(0)] * 200 + [v[-1]] * 5, atol=1e-5)


@pytest.mark.parametrize(("factor", "condition"), [("/ len(i)", ""), ("/ n[b]", ""), ("* (1 / n[b])", ", i > 0")])
def test_a_sum_of_nothing_is_zero_whatever_its_factors(run, factor, condition):
    statement = f"out[b,d,e] = sum(i, x[i,d] * y[i,e] {factor}{condition})"
    op, (x, y) = expression(ROWS | {"e": 24}, {"x": "id", "y": "ie", "n": "b"}, statement), noise(2, 5, 24)
    found, first = run(op, x=x, y=y, n=np.array([0.0, 5, 0]), offsets=[0, 0, 5, 5]), bool(condition)
    assert not found[[0, 2]].any()
    np.testing.assert_allclose(found[1], x[first:].T @ y[first:] / 5, atol=1e-5)


@pytest.mark.parametrize(
    ("term", "page"),
    [
        ("x[table[j // 16],d]", lambda page: page),
        ("x[table[j // 16] % 4,d]", lambda page: page % 4),
        ("x[table[j // 16] + 1,d]", lambda page: page + 1),
        ("x[moved[table[j // 16]],d]", lambda page: 7 - page),
        ("sum(e, x[table[j // 16],e] * (e == d))", lambda page: page),
    ],
)
def test_a_read_through_an_index_past_its_table_is_zero(run, term, page):
    dims = {"j": "offsets", "p": "page_offsets", "n": 8, "d": 24, "e": 24}
    table, moved = ({"dims": [name], "index_into": "n"} for name in "pn")
    op, x = expression(dims, {"x": "nd", "table": table, "moved": moved}, f"out[j,d] = {term}"), noise(8, 24)
    arrays = {"x": x, "table": np.array([5, 2]), "moved": np.arange(8)[::-1]}
    arrays |= {"offsets": [0, 40, 43, 59], "page_offsets": [0, 1, 1, 2]}
    expected = np.zeros((59, 24), np.float32)
    expected[:16], expected[43:] = x[page(5)], x[page(2)]
    np.testing.assert_array_equal(run(op, **arrays), expected)
    np.testing.assert_array_equal(reference(program_of(op), arrays), expected)
