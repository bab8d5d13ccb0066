"""What integers, functions, ranks and scatters mean: the reference and a kernel, each against plain NumPy."""

import itertools

import numpy as np
import pytest
import scipy.special
from cpus import TARGETS, as_tuple, assert_close, bundle
from expressions import expression

from ragtune import InputError, load
from tuner.ops import program_of
from tuner.ops.reference import reference

LENGTHS = [5, 0, 1, 300, 17]
OFFSETS, TOTAL = np.cumsum([0, *LENGTHS]), sum(LENGTHS)
ROWS = {"i": "offsets", "j": "offsets"}
INT64 = np.iinfo(np.int64)


def typed(dims, dtype):
    return {"dims": list(dims), "dtype": dtype}


def segments(values):
    return [values[start:stop] for start, stop in itertools.pairwise(OFFSETS)]


def assert_gives(op, arrays, *expected, targets=TARGETS[:1]):
    arrays, program = {"offsets": OFFSETS, **arrays}, program_of(op)
    for tensor, wanted in zip(program.results, expected, strict=True):
        assert_close(reference(program, arrays, tensor.name), np.asarray(wanted), 1e-12)
    for target in targets:
        results = as_tuple(load(bundle(op, target))(**arrays))
        for tensor, found, wanted in zip(program.results, results, expected, strict=True):
            assert found.dtype.name == tensor.dtype
            assert_close(found, np.asarray(wanted), program.tolerance_of(tensor), tensor.name)


def test_timestamps_in_nanoseconds_keep_their_differences():
    times = 1_700_000_000_000_000_000 + np.random.default_rng(0).integers(0, 10**11, TOTAL)
    compute = [
        "age[i] = max(j, t[j]) - t[i]",
        "day[i] = t[i] // 86400000000000",
        "near[i] = mean(j, 0.5 * (t[i] - t[j]))",
    ]
    op = expression(
        ROWS, {"t": typed("i", "int64")}, *compute, outputs=[typed_result("age"), typed_result("day"), "near"]
    )
    parts = [each for each in segments(times) if len(each)]
    ages, near = [each.max() - each for each in parts], [(each[:, None] - each).mean(1) / 2 for each in parts]
    assert_gives(op, {"t": times}, np.concatenate(ages), times // 86400000000000, np.concatenate(near))


def typed_result(name, dtype="int64"):
    return {"name": name, "dtype": dtype}


def test_integers_divide_and_wrap_as_numpys_do():
    values = [0, 1, -1, 7, -7, 8, -8, 2**40 + 1, -(2**40), INT64.max, INT64.min]
    x, y = (np.resize(each, TOTAL) for each in np.array(list(itertools.product(values, values))).T)
    terms = {
        "q": "x[i] // y[i]",
        "r": "x[i] % y[i]",
        "p": "x[i] * y[i] % 1000",
        "s": "x[i] // 8 + x[i] % 8 + abs(y[i]) % 3",
    }
    compute, inputs = [f"{name}[i] = {term}" for name, term in terms.items()], dict.fromkeys("xy", typed("i", "int64"))
    op = expression(ROWS, inputs, *compute, outputs=list(map(typed_result, terms)))
    with np.errstate(all="ignore"):
        assert_gives(op, {"x": x, "y": y}, x // y, x % y, x * y % 1000, x // 8 + x % 8 + abs(y) % 3)


def test_a_result_of_integers_rounds_down_and_stays_in_its_range():
    x = np.resize(np.array([-1000, -128.5, -0.5, 0, 0.5, 41, 126.9, 300, np.inf, -np.inf], np.float32), TOTAL)
    compute = ["small[i] = x[i]", "byte[i] = x[i]", "set[i] = x[i]"]
    outputs = [typed_result("small", "int8"), typed_result("byte", "uint8"), typed_result("set", "bool")]
    op = expression(ROWS, {"x": "i"}, *compute, outputs=outputs)
    assert_gives(op, {"x": x}, np.floor(x).clip(-128, 127), np.floor(x).clip(0, 255), x != 0)


def test_a_whole_quotient_is_not_rounded_below_itself():
    op = expression({"i": "offsets", "d": 32}, {"by": "i"}, "out[i,d] = int(d * by[i] / by[i])")
    by = np.arange(1, TOTAL + 1, dtype=np.float32)
    assert_gives(op, {"by": by}, np.tile(np.arange(32.0), (TOTAL, 1)))


def test_a_subscript_of_any_value_reads_0_outside_its_tensor():
    x = np.resize(np.array([0.5, 2.9, 3, -0.5, np.nan, np.inf, -np.inf, 1e30], np.float32), TOTAL)
    ids = np.resize([0, 2**62, 2**62 + 1, -(2**62), INT64.max, INT64.min], TOTAL)
    inputs = {"x": "i", "ids": typed("i", "int64"), "w": "n"}
    op = expression(
        ROWS | {"n": 3}, inputs, "a[i] = w[int(x[i])]", "c[i] = w[ids[i] * 2 + 1] + w[abs(ids[i])]", outputs=["a", "c"]
    )
    arrays = {"x": x, "ids": ids, "w": np.array([1, 2, 3], np.float32)}
    assert_gives(op, arrays, np.resize([1.0, 3, 0, 0, 0, 0, 0, 0], TOTAL), 3.0 * (ids == 0) + 2 * (ids == INT64.min))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa)
def test_functions_are_accurate_element_by_element(target):
    rng = np.random.default_rng(0)
    special = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e6, -8388607.5, 1e9, np.inf, -np.inf, np.nan]
    pairs = np.concatenate([list(itertools.product(special, special)), rng.normal(0, 5, (2000, 2))])
    x, y = np.ascontiguousarray(pairs.T, np.float32)
    plain = {"sin": np.sin, "cos": np.cos, "floor": np.floor, "sigmoid": scipy.special.expit}
    plain |= {"silu": lambda v: v * scipy.special.expit(v), "gelu": lambda v: v * scipy.special.ndtr(v)}
    # Their names stay free for tensors.
    compute = [*(f"{name}[i] = {name}(x[i])" for name in plain), "pow[i] = pow(x[i], y[i])"]
    op = expression(ROWS, {"x": "i", "y": "i"}, *compute, outputs=[*plain, "pow"])
    *found, powers = load(bundle(op, target))(x=x, y=y, offsets=[0, len(x)])
    with np.errstate(all="ignore"):
        for values, (name, function) in zip(found, plain.items(), strict=True):
            np.testing.assert_allclose(values, function(x.astype(float)), rtol=2e-6, atol=2e-6, err_msg=name)
        np.testing.assert_allclose(powers, np.power(x.astype(float), y).astype(np.float32), rtol=2e-7, atol=1e-37)


def ranked(values, count):
    """By a stable sort, with NaN first."""
    order = sorted(
        range(len(values)), key=lambda at: (values[at] == values[at], -values[at] if values[at] == values[at] else 0)
    )
    padding = max(count - len(values), 0)
    return [*values[order[:count]], *[0] * padding], order[:count] + [-1] * padding


@pytest.mark.parametrize(("count", "width"), [(1, 1), (8, 1), (33, 1), (1, 18), (8, 18), (33, 18), (1, 64), (2, 203)])
def test_ranks_take_the_first_of_equals_and_nan_as_the_largest(count, width):
    rng = np.random.default_rng(count)
    x = rng.choice([0, -0.0, 1, -1, 2.5, -np.inf, np.inf, 1e-42, np.nan], (TOTAL, width), p=[0.123] * 8 + [0.016])
    x, dims = x.astype(np.float32), {"j": "offsets", "d": width, "k": count}
    compute = ["at[b,d,k] = argtopk(j, x[j,d], k)", "high[b,d] = argmax(j, x[j,d])", "low[b,d] = argmin(j, x[j,d])"]
    op = expression(
        dims, {"x": "jd"}, *compute, "top[b,d,k] = topk(j, x[j,d], k)", outputs=["top", "at", "high", "low"]
    )
    top, at = np.array([[ranked(column, count) for column in each.T] for each in segments(x)]).transpose(2, 0, 1, 3)
    high, low = (
        [find(each, 0) if len(each) else [-1] * width for each in segments(x)] for find in (np.argmax, np.argmin)
    )
    assert_gives(op, {"x": x}, top, at, high, low, targets=TARGETS if count == 8 or width > 18 else TARGETS[:1])


@pytest.mark.parametrize("count", [3, 40])
def test_integers_are_ranked_exactly(count):
    x = np.random.default_rng(0).choice([INT64.min, INT64.max, INT64.max - 1, 2**53, 2**53 + 1], TOTAL)
    x[:5] = INT64.min
    compute = ["at[b,k] = argtopk(j, x[j], k)", "low[b] = argmin(j, x[j])"]
    op = expression(ROWS | {"k": count}, {"x": typed("j", "int64")}, *compute, outputs=["at", "low"])
    at = [ranked(each.astype(object), count)[1] for each in segments(x)]
    assert_gives(op, {"x": x}, at, [each.argmin() if len(each) else -1 for each in segments(x)])


def test_logsumexp_takes_any_finite_terms_and_is_minus_infinity_of_none():
    x = np.random.default_rng(0).normal(5000, 30, TOTAL).astype(np.float32)
    op = expression(ROWS, {"x": "j"}, "out[b] = logsumexp(j, x[j])")
    assert_gives(op, {"x": x}, [np.logaddexp.reduce(each.astype(float)) for each in segments(x)])


SCATTER_DIMS = {"e": "offsets", "d": 40, "n": {"typical": 1000}}
COLUMN = {"dims": ["e"], "index_into": "n", "skip": -1}


def edges(rows):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(TOTAL, 40)).astype(np.float32), "col": rng.integers(-1, rows, TOTAL)}


def test_later_statements_read_what_all_segments_added():
    compute = ["total[col[e],d] += x[e,d]", "count[col[e]] += 1", "means[n,d] = total[n,d] / maximum(count[n], 1)"]
    compute.append("centred[e,d] = x[e,d] - means[col[e],d]")
    op = expression(SCATTER_DIMS, {"x": "ed", "col": COLUMN}, *compute, outputs=[typed_result("count"), "centred"])
    x, col = edges(30).values()
    total, count = np.zeros((32, 40)), np.bincount(col[col >= 0], minlength=31)
    np.add.at(total, col[col >= 0], x[col >= 0])
    assert_gives(
        op, {"x": x, "col": col, "n": 31}, count, x - total[col] / np.maximum(np.append(count, 0)[col, None], 1)
    )


def test_a_scatter_adds_in_order_on_any_number_of_threads():
    op, rng = expression(SCATTER_DIMS, {"x": "ed", "col": COLUMN}, "out[col[e],d] += x[e,d]"), np.random.default_rng(0)
    x, col = rng.normal(size=(20000, 40)).astype(np.float32), rng.zipf(1.3, 20000) % 501
    expected = np.zeros((501, 40), np.float32)
    np.add.at(expected, col, x)
    for threads in (1, 2, 7):
        kernel = load(bundle(op), threads=threads)
        np.testing.assert_array_equal(kernel(x=x, col=col, offsets=[0, 3, 20000], n=501), expected)
    assert kernel(x=x[:0], col=col[:0], offsets=[0], out=np.ones((3, 40), np.float32)).tolist() == [[0] * 40] * 3


def test_a_scatter_may_have_one_dimension_twice():
    op = expression(SCATTER_DIMS, {"col": COLUMN, "row": COLUMN}, "links[row[e],col[e]] += 1")
    row, col = np.random.default_rng(0).integers(0, 6, (2, TOTAL))
    assert_gives(op, {"row": row, "col": col, "n": 6}, np.histogram2d(row, col, [np.arange(7)] * 2)[0])


def test_a_comparison_of_a_sum_counts_as_an_integer():
    op = expression({"i": "offsets", "d": 40}, {"x": "id"}, "out[i] = ((sum(d, x[i,d]) > 0) + i) % 2 + 0.5")
    x = edges(9)["x"]
    assert_gives(op, {"x": x}, ((x.sum(1) > 0) + np.concatenate([np.arange(n) for n in LENGTHS])) % 2 + 0.5)


def test_a_write_in_place_keeps_the_rest_and_the_last_wins():
    op = expression(SCATTER_DIMS, {"x": "ed", "col": COLUMN}, "cache[col[e],d] = x[e,d]")
    arrays, kernel = edges(400), load(bundle(op), threads=3)
    expected = np.full((400, 40), 9, np.float32)
    for row, place in zip(*arrays.values(), strict=True):
        if place >= 0:
            expected[place] = row
    for cache in (np.full((400, 40), 9, np.float32), np.full((400, 80), 9, np.float32)[:, ::2]):
        assert kernel(**arrays, offsets=OFFSETS, out=cache) is cache
        np.testing.assert_array_equal(cache, expected)
    np.testing.assert_array_equal(kernel(**arrays, offsets=OFFSETS, n=400), np.where(expected == 9, 0, expected))


@pytest.mark.parametrize("skip", [-1, 0])
def test_a_read_through_a_skipped_index_gives_0(skip):
    inputs = {"table": "nd", "col": COLUMN | {"skip": skip}}
    op, table = expression(SCATTER_DIMS, inputs, "out[e,d] = table[col[e] + 1,d]"), edges(9)["x"]
    col = np.random.default_rng(0).integers(skip, 9, TOTAL)
    assert_gives(op, {"table": table, "col": col}, table[col + 1].astype(float) * (col != skip)[:, None])


@pytest.mark.parametrize(
    ("compute", "fields", "problem"),
    [
        ("out[b,j] = topk(i, x[i,0], j)", {}, "b can only be the first dimension"),
        ("out[j] = topk(i, x[i,0], j)", {}, "the rank j must have a fixed size"),
        ("out[b] = topk(i, x[i,0], 3)", {}, "the rank is an index of a fixed size"),
        ("out[b] = topk(i, x[i,0], d)", {}, "the index d is neither on the left"),
        ("out[b,d] = topk(i, x[i,d], d)", {}, "cannot depend on the rank d"),
        ("out[b,d] = topk(i, x[i,0])", {}, r"write topk\(index, term, k\)"),
        ("out[i] = x[i,floor(x[i,0])]", {}, r"or is an int\(\)"),
        ("out[i] = x[i,0] // 2", {}, r"for a float, use int\(\) or floor\(\)"),
        ("out[i] = pow(x[i,0])", {}, "pow takes 2 arguments"),
        ("out[col[i] // 2] += 1", {}, "does not say its dimension"),
        ("out[col[i]] += x[i,d]", {}, "the index d is neither on the left"),
        ("out[col[i]] += 1", {"outputs": [{"name": "out", "dims": ["d", "d"]}]}, "outputs gives out 2 dimensions"),
        ("t[col[i]] = 1; out[i] = 2", {}, "written in place, so it must be among the outputs"),
        ("t[col[i]] = 1; out[i] = t[0]", {"outputs": ["t", "out"]}, "no statement can read it"),
        ("out[i] = 1", {"outputs": ["x"]}, r"outputs\[0\]: no statement computes x"),
        ("out[i] = 1", {"outputs": ["out", "out"]}, r"outputs\[1\]: out is listed twice"),
        ("t[d] = 1; out[i] = 1", {"outputs": ["t"]}, "the result needs a ragged dimension"),
    ],
)
def test_misuse_is_refused_with_its_cause(compute, fields, problem):
    inputs = {"x": "id", "col": {"dims": ["i"], "index_into": "d"}}
    with pytest.raises(InputError, match=problem):
        program_of(expression(ROWS | {"d": 8}, inputs, *compute.split("; "), **fields))
