"""Scatter-add and writes in place on OpenCL, against NumPy's `add.at` and assignment."""

import time

import numpy as np
import pyopencl.array
import pytest
from expressions import expression
from gpus import kernel, run

from ragtune import InputError

DIMS = {"e": "offsets", "d": 12, "n": {"typical": 50}}
INPUTS = {"x": "ed", "col": {"dims": ["e"], "index_into": "n", "skip": -1}}
ADD = expression(DIMS, INPUTS, "out[col[e],d] += x[e,d]")
WRITE = expression(DIMS, INPUTS, "cache[col[e],d] = x[e,d]")


def edges(count, rows):
    """Their sizes differ so much that a sum's bits show its order."""
    rng = np.random.default_rng(count)
    x = (rng.standard_normal((count, 12)) * 10.0 ** rng.integers(-4, 4, (count, 1))).astype(np.float32)
    return {"x": x, "col": rng.integers(-1, rows, count), "offsets": np.array([0, count // 3, count // 3, count])}


def added(x, col, rows):
    total, inside = np.zeros((rows, 12), np.float32), (col >= 0) & (col < rows)
    np.add.at(total, col[inside], x[inside])
    return total


def on_device(loaded, arrays):
    return {name: pyopencl.array.to_device(loaded.stream, values) for name, values in arrays.items()}


@pytest.mark.parametrize(("count", "rows"), [(0, 5), (1, 1), (128, 9), (129, 9), (700, 1), (5000, 40), (3000, 9000)])
def test_terms_are_added_in_their_order_so_every_run_has_the_same_bits(count, rows):
    arrays = edges(count, rows)
    found = run(kernel(ADD, "opencl"), arrays | {"n": rows})
    np.testing.assert_array_equal(found, added(arrays["x"], arrays["col"], rows))


def test_a_batch_of_no_segments_gives_zeros_of_the_named_size():
    loaded, arrays = kernel(ADD, "opencl"), edges(0, 5) | {"offsets": [0]}
    np.testing.assert_array_equal(loaded(**arrays, n=7), np.zeros((7, 12)))
    assert not loaded(**arrays, out=np.full((3, 12), np.nan, np.float32)).any()
    with pytest.raises(InputError, match="n is missing"):
        loaded(**arrays)


@pytest.mark.parametrize("offsets", [[0, 100, 300], [-9, 100, 2**30], [0, 250, 50, 300], [40, 200], [300]], ids=str)
def test_unchecked_indices_and_offsets_on_the_device_reach_nothing_outside(offsets):
    loaded, arrays = kernel(ADD, "opencl"), edges(300, 9)
    arrays["col"][:6] = 9, -2, 2**32 + 3, 2**31, -(2**63), 2**63 - 1
    found = loaded(**on_device(loaded, arrays | {"offsets": np.array(offsets)}), n=9).get()
    rows = slice(max(offsets[0], 0), offsets[-1])
    np.testing.assert_array_equal(found, added(arrays["x"][rows], arrays["col"][rows], 9))


def test_the_last_write_wins_and_the_rest_of_out_is_kept():
    loaded, arrays = kernel(WRITE, "opencl"), edges(400, 200)

    def written(cache):
        for row, values in zip(arrays["col"], arrays["x"], strict=True):
            if row >= 0:
                cache[row] = values
        return cache

    np.testing.assert_array_equal(loaded(**arrays, n=250), written(np.zeros((250, 12))))
    before = np.full((250, 12), 7, np.float32)
    np.testing.assert_array_equal(loaded(**arrays, out=np.asfortranarray(before)), written(before.copy()))
    there = on_device(loaded, arrays | {"col": arrays["col"].astype(np.int32), "out": before})
    assert loaded(**there) is there["out"]
    np.testing.assert_array_equal(there["out"].get(), written(before.copy()))


@pytest.mark.parametrize("inputs_there", [False, True])
def test_a_cache_on_the_device_is_written_beside_a_new_result(inputs_there):
    op = expression(DIMS, INPUTS, "twice[e,d] = 2 * x[e,d]", "cache[col[e],d] = x[e,d]", outputs=["twice", "cache"])
    loaded, arrays = kernel(op, "opencl"), edges(3, 5) | {"col": np.array([4, -1, 1])}
    cache, x = pyopencl.array.to_device(loaded.stream, np.ones((5, 12), np.float32)), arrays["x"]
    twice, same = loaded(**(on_device(loaded, arrays) if inputs_there else arrays), out=(None, cache))
    assert same is cache
    np.testing.assert_array_equal(twice.get() if inputs_there else twice, 2 * x)
    np.testing.assert_array_equal(cache.get(), [np.ones(12), x[2], np.ones(12), np.ones(12), x[0]])


@pytest.mark.full
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_statements_follow_a_scatter(seed):
    compute = ["total[col[e],d] += x[e,d]", "count[col[e]] += 1", "mean[n,d] = total[n,d] / maximum(count[n], 1)"]
    compute += ["busiest = argmax(n, count[n])", "back[e,d] = x[e,d] - mean[col[e],d]"]
    op = expression(DIMS, INPUTS, *compute, outputs=["mean", {"name": "count", "dtype": "int32"}, "busiest", "back"])
    arrays = edges(900, 30)
    x, col = arrays["x"], arrays["col"]
    mean, count, busiest, back = run(kernel(op, "opencl", seed), arrays | {"n": 33})
    np.testing.assert_array_equal(count, np.bincount(col[col >= 0], minlength=33))
    np.testing.assert_allclose(mean, added(x, col, 33) / np.maximum(count, 1)[:, None], rtol=1e-6)
    np.testing.assert_allclose(back, x - np.where(col[:, None] >= 0, mean[col], 0), atol=1e-3)
    assert busiest == count.argmax()


@pytest.mark.full
@pytest.mark.parametrize("seed", [None, 1])
def test_each_segment_has_its_own_target_and_pairs_of_rows_may_be_scattered(seed):
    dims = {"i": "offsets", "j": "offsets", "k": 10}
    compute = ["gaps[b,abs(t[i] - t[j])] += 1 + 0 * (i + j)", "moved[t[i]] += t[i] * 1000000007"]
    outputs = [
        {"name": "gaps", "dims": ["b", "k"], "dtype": "int64"},
        {"name": "moved", "dims": ["i"], "dtype": "int64"},
    ]
    op = expression(dims, {"t": {"dims": ["i"], "dtype": "int32"}}, *compute, outputs=outputs)
    offsets, t = np.array([0, 3, 3, 70, 71]), np.random.default_rng(0).integers(-2, 20, 71, np.int32)
    gaps, moved = run(kernel(op, "opencl", seed), {"t": t, "offsets": offsets})
    for own, counts, sums in zip(np.split(t, offsets[1:-1]), gaps, np.split(moved, offsets[1:-1]), strict=True):
        np.testing.assert_array_equal(counts, np.bincount(abs(own[:, None] - own).ravel(), minlength=10)[:10])
        hits = np.bincount(own[own >= 0], minlength=len(own))[: len(own)]
        np.testing.assert_array_equal(sums, hits * np.arange(len(own)) * 1000000007)


@pytest.mark.full
def test_a_target_may_have_one_dimension_twice():
    op = expression(DIMS, {"w": "e", "row": INPUTS["col"], "col": INPUTS["col"]}, "matrix[row[e],col[e]] += w[e]")
    row, col = np.random.default_rng(0).integers(0, 20, (2, 300))
    arrays, expected = {"w": np.ones(300, np.float32), "row": row, "col": col}, np.zeros((20, 20))
    np.add.at(expected, (row, col), 1)
    np.testing.assert_array_equal(run(kernel(op, "opencl"), arrays | {"offsets": [0, 300], "n": 20}), expected)


@pytest.mark.full
def test_the_time_does_not_grow_as_rows_times_terms():
    """That product is 250 billion here."""
    loaded, arrays = kernel(ADD, "opencl"), edges(500_000, 500_000)
    loaded(**edges(999, 9), n=9)
    start = time.process_time()
    found = loaded(**arrays, n=500_000)
    assert time.process_time() - start < 10
    np.testing.assert_array_equal(found, added(arrays["x"], arrays["col"], 500_000))
