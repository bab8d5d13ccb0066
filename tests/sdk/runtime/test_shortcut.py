"""A call with `out` takes the general way, so it is what the shortcut is held to."""

import numpy as np
import pytest
from cpus import bundle, inputs, operator

from ragtune import InputError, load
from ragtune.runtime.kernel import Kernel

LINEAR = operator("linear", in_features=70, out_features=83, bias=True, activation="gelu")
GROUPED = operator("grouped_matmul", groups=3, in_features=8, out_features=5)
MEAN = operator("segment_reduce", features=20, reduce="mean")
SCALED = operator(
    "expression",
    dims={"i": "offsets", "d": 4},
    inputs={"x": ["i", "d"], "scale": ["b", "d"]},
    compute=["out[i,d] = x[i,d] * scale[b,d]"],
)


def bound(op, lengths, names=("weight", "bias")):
    arrays = inputs(op, lengths)
    return load(bundle(op)).bind(**{name: arrays.pop(name) for name in names if name in arrays}), arrays


@pytest.mark.parametrize("op", [LINEAR, GROUPED, MEAN], ids=lambda op: op.kind)
def test_the_usual_call_takes_it_and_has_the_same_result(op, monkeypatch):
    kernel, arrays = bound(op, [4, 0, 9])
    expected = kernel(**arrays, out=np.full_like(kernel(**arrays), np.nan))
    monkeypatch.delattr(Kernel, "_call")
    np.testing.assert_array_equal(kernel(**arrays), expected)


@pytest.mark.parametrize("rearrange", [np.asfortranarray, lambda x: np.repeat(x, 2, axis=1)[:, ::2]])
def test_an_input_that_is_not_dense_is_still_read_right(rearrange):
    kernel, arrays = bound(MEAN, [4, 0, 9])
    np.testing.assert_array_equal(kernel(**arrays | {"x": rearrange(arrays["x"])}), kernel(**arrays))


@pytest.mark.parametrize(
    ("op", "names", "message"),
    [(GROUPED, ["weight"], "this operator takes 3"), (SCALED, ["scale"], r"scale must have shape \[4, 4\]")],
)
def test_more_segments_than_a_bound_input_has_are_refused(op, names, message):
    kernel, arrays = bound(op, [4, 0, 9], names)
    with pytest.raises(InputError, match=message):
        kernel(x=arrays["x"], offsets=[0, 1, 2, 3, 13])
