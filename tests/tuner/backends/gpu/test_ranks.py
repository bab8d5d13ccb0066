"""argmax and topk on OpenCL, against NumPy's stable sort."""

import time

import numpy as np
import pytest
from expressions import expression
from gpus import kernel, run

HARD = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1, -1, 3.4e38, -3.4e38, 2e-38], np.float32)
LIMITS = np.iinfo(np.int64)


def top(k, dtype="float32", condition=""):
    compute = [f"best[b,k] = topk(j, x[j], k{condition})", f"place[b,k] = argtopk(j, x[j], k{condition})"]
    outputs = [{"name": "best", "dtype": dtype}, "place"]
    return expression({"j": "offsets", "k": k}, {"x": {"dims": ["j"], "dtype": dtype}}, *compute, outputs=outputs)


def in_order(row):
    return (
        np.lexsort((-np.where(np.isnan(row), 0, row), ~np.isnan(row))) if row.dtype.kind == "f" else np.lexsort([~row])
    )


def assert_ranked(loaded, rows, allowed=lambda places: places >= 0):
    offsets = np.cumsum([0, *map(len, rows)])
    best, place = run(loaded, {"x": np.concatenate(rows), "offsets": offsets})
    for row, values, places in zip(rows, best, place, strict=True):
        order = in_order(row)
        order = order[allowed(order)][: len(places)]
        np.testing.assert_array_equal(places, [*order, *[-1] * (len(places) - len(order))])
        np.testing.assert_array_equal(values[: len(order)], row[order])
        assert not values[len(order) :].any()


def float_rows(*lengths):
    rng = np.random.default_rng(0)
    noise = [rng.standard_normal(length, np.float32) for length in lengths]
    rising = np.arange(max(lengths), dtype=np.float32)
    return [*noise, *(rng.choice(HARD, length) for length in lengths), rising, -rising, rising * 0 - np.inf]


def test_ties_go_to_the_first_and_a_nan_is_the_largest():
    assert_ranked(kernel(top(7), "opencl"), float_rows(0, 1, 6, 7, 8, 33, 500))


def test_integers_are_ranked_exactly_under_a_condition():
    rng, values = np.random.default_rng(0), [LIMITS.min, LIMITS.min + 1, -1, 0, 2**32, 2**53, 2**53 + 1, LIMITS.max]
    rows = [*(rng.choice(values, length) for length in (0, 2, 50, 900)), np.full(70, LIMITS.min)]
    loaded = kernel(top(40, "int64", ", j % 3 != 1 and j < 800"), "opencl")
    assert_ranked(loaded, rows, lambda places: (places % 3 != 1) & (places < 800))


@pytest.mark.full
@pytest.mark.parametrize("row_team", [1, 8, 128])
@pytest.mark.parametrize("k", [1, 2, 16, 17, 4096])
def test_any_number_of_ranks_with_any_team(k, row_team):
    assert_ranked(kernel(top(k), "opencl", row_team=row_team), float_rows(0, k - 1, k, k + 1, 9000))


@pytest.mark.full
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_argmax_and_argmin_along_either_axis_are_numpys(seed):
    compute = ["down[b,d] = argmax(j, x[j,d])", "across[j] = argmin(d, x[j,d])"]
    op = expression({"j": "offsets", "d": 70}, {"x": "jd"}, *compute, outputs=["down", "across"])
    x = np.random.default_rng(0).integers(-9, 9, (300, 70)).astype(np.float32)
    x[[5, 200, 201], [3, 9, 9]] = np.nan
    down, across = run(kernel(op, "opencl", seed), {"x": x, "offsets": np.array([0, 1, 1, 300])})
    np.testing.assert_array_equal(down, [np.zeros(70), np.full(70, -1), x[1:].argmax(0)])
    np.testing.assert_array_equal(across, x.argmin(1))


@pytest.mark.full
def test_4096_ranks_of_two_million_rising_terms_take_no_pass_for_each_rank():
    """Every term enters a heap. A pass for each rank would make 8 billion comparisons."""
    loaded, x = kernel(top(4096), "opencl"), np.arange(2_000_000, dtype=np.float32)
    loaded(x=x[:9], offsets=[0, 9])
    start = time.process_time()
    _, place = loaded(x=x, offsets=[0, len(x)])
    assert time.process_time() - start < 4
    np.testing.assert_array_equal(place[0], np.arange(len(x))[::-1][:4096])
