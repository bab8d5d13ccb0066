"""Calls with arrays on a GPU. Without one, OpenCL runs on PoCL, and CUDA goes through a stand-in for CuPy."""

import numpy as np
import pytest
from cpus import assert_matches, inputs, operator
from expressions import OTHERS
from gpus import every_operator, kernel_with_arrays, sent

from ragtune import InputError, Kernel

OPERATORS = every_operator()
SOFTMAX, GROUPED, GATHER = OPERATORS["segment_softmax"], OPERATORS["grouped_matmul"], OTHERS["neighbour sum"]
both = pytest.mark.parametrize("backend", ["opencl", "cuda"])


def all_sent(loaded, arrays):
    return {name: sent(loaded, values) for name, values in arrays.items()}


@both
def test_host_arrays_are_copied_there_and_back(backend):
    loaded, arrays = kernel_with_arrays(GROUPED, backend), inputs(GROUPED, [70, 0, 5])
    assert isinstance(loaded, Kernel)
    bound = loaded.bind(weight=arrays["weight"])
    record = bound.record_lengths()
    result = bound(x=np.asfortranarray(arrays["x"]), offsets=[0, 70, 70, 75])
    assert_matches(GROUPED, result, arrays)
    out = np.zeros((75, 48), np.float32)[:, ::2]
    assert loaded(**arrays, out=out) is out
    np.testing.assert_array_equal(out, result)
    assert record.calls == 1
    assert bound(x=arrays["x"][:0], offsets=[0, 0, 0, 0]).shape == (0, 24)


@both
@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_device_arrays_give_a_device_array(backend, integers):
    for op in (GROUPED, GATHER):
        loaded, arrays = kernel_with_arrays(op, backend), inputs(op, [70, 0, 5])
        there = all_sent(loaded, {n: a.astype(integers) if a.dtype.kind == "i" else a for n, a in arrays.items()})
        first = next(iter(there))
        result = loaded(**there)
        assert type(result) is type(there[first])
        assert_matches(op, result.get(), arrays)
        out = sent(loaded, np.full(result.shape, np.nan, np.float32))
        assert loaded.bind(**{first: there.pop(first)})(**there, out=out) is out
        assert_matches(op, out.get(), arrays)


@both
def test_offsets_and_indices_on_the_device_are_clamped(backend):
    loaded, arrays = kernel_with_arrays(GATHER, backend), inputs(GATHER, [4, 3, 2])
    wild = arrays | {"offsets": np.array([-5, 4, 7, 2**30]), "col": arrays["col"].copy()}
    wild["col"][[0, 5]] = -(2**30), 2**30
    rows = arrays["x"][arrays["col"]]
    rows[[0, 5]] = 0
    expected = np.add.reduceat(rows, [0, 4, 7])
    np.testing.assert_allclose(loaded(**all_sent(loaded, wild)).get(), expected, atol=1e-5)
    falling = loaded(**all_sent(loaded, wild | {"offsets": np.array([0, 7, 4, 9])})).get()
    np.testing.assert_allclose(falling, [rows[:7].sum(0), np.zeros(64), rows[4:].sum(0)], atol=1e-5)
    with pytest.raises(InputError, match=r"col\[0\] is -1073741824"):
        loaded(**wild | {"offsets": arrays["offsets"]})


@both
def test_bad_device_arguments_are_refused(backend):
    loaded, arrays = kernel_with_arrays(GROUPED, backend), inputs(GROUPED, [7, 0, 5])
    there = all_sent(loaded, arrays)
    for changes, message in [
        ({"x": sent(loaded, arrays["x"].astype(np.float16))}, "x must have dtype float32, not float16"),
        ({"x": sent(loaded, np.zeros((12, 80), np.float32))[:, ::2]}, "x must be contiguous"),
        ({"x": sent(loaded, np.zeros((12, 41), np.float32))}, r"x must have shape \[12, 40\]"),
        ({"offsets": sent(loaded, np.zeros(4, np.float32))}, "offsets must be B . 1 of int32 or int64"),
        ({"offsets": sent(loaded, np.zeros(3, np.int32))}, "2 segments, but this operator takes 3"),
        ({"offsets": [0, 7, 5, 12]}, "must not decrease"),
        ({"out": sent(loaded, np.zeros((11, 24), np.float32))}, r"out must have shape \[12, 24\]"),
        ({"stream": "fast"}, "stream"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded(**there | changes)


@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("bind", ["bind", "bind_view"])
def test_weights_are_packed_once_they_are_all_bound(backend, bind):
    op = operator("linear", in_features=72, out_features=40, bias=True, precision="bfloat16")
    loaded, arrays = kernel_with_arrays(op, backend), inputs(op, [9, 30])
    assert_matches(op, loaded(**arrays), arrays)
    weight = sent(loaded, arrays["weight"])
    bound = getattr(loaded.bind(bias=arrays["bias"]), bind)(weight=weight)
    assert bound.executable.packed and "weight" not in bound.executable.resident
    np.testing.assert_array_equal(bound(x=arrays["x"], offsets=arrays["offsets"]), loaded(**arrays))
