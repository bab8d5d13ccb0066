"""Layouts, sizes and indices that only some operators have. Most values here are worked out by hand."""

import subprocess
import sys

import numpy as np
import pytest
from cpus import assert_matches, bundle, inputs, operator
from expressions import OTHERS

from ragtune import InputError, load

GRAPH = OTHERS["neighbour sum"]


def floats(*values):
    return np.array(values, np.float32)


def test_triangles_need_no_offsets():
    a, b = floats(1, 2, 3), floats([1, 10], [100, 1000])
    trmm = load(bundle(operator("trmm")))
    assert trmm(a=a, b=b).tolist() == trmm.bind(a=a)(b=b).tolist() == [[1, 10], [302, 3020]]
    assert load(bundle(operator("trmul")))(a=a, b=a).tolist() == [1, 4, 9]
    with pytest.raises(InputError, match=r"a must be a triangle packed by rows.*not \[2, 2\]"):
        trmm(a=b, b=b)
    with pytest.raises(InputError, match=r"b must have shape \[2, 2\], not \[3\]"):
        trmm(a=a, b=a)
    with pytest.raises(InputError, match=r"^b is missing"):
        trmm(a=a)


def test_vgemm_is_flat_and_a_depth_of_nothing_gives_zeros():
    kernel = load(bundle(operator("vgemm")))
    sizes = {"m_offsets": [0, 1, 3], "n_offsets": [0, 2, 3], "k_offsets": [0, 2, 2]}
    assert kernel(a=floats(1, 2), b=floats(1, 2, 3, 4), **sizes).tolist() == [7, 10, 0, 0]
    with pytest.raises(InputError, match=r"b must have shape \[4\], not \[2, 2\]: it is flat"):
        kernel(a=floats(1, 2), b=floats([1, 2], [3, 4]), **sizes)
    with pytest.raises(InputError, match="n_offsets has 1 segments, but m_offsets has 2"):
        kernel(a=floats(1, 2), b=floats(1, 2, 3, 4), **{**sizes, "n_offsets": [0, 2]})
    with pytest.raises(InputError, match="a must have shape"):  # 2**32 squared is 0 in 64 bits
        kernel(a=floats(), b=floats(), m_offsets=[0, 2**32], n_offsets=[0, 0], k_offsets=[0, 2**32])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"causal": True}, [4 / 3, 3.5]),
        ({"causal": True, "window": 2}, [2, 6.5]),
        ({"window": 2}, [14 / 3, 6.5]),
        ({}, [3.5, 3.5]),
    ],
)
def test_a_cache_lines_its_last_key_up_with_the_last_query(fields, expected):
    kernel = load(bundle(operator("attention", heads=1, head_dim=1, cross=True, **fields)))
    q, v = floats(0, 0, 0).reshape(3, 1, 1), floats(0, 1, 3, 10).reshape(4, 1, 1)
    result = kernel(q=q, k=v, v=v, offsets=[0, 2, 3], kv_offsets=[0, 4, 4])
    np.testing.assert_allclose(result.ravel(), [*expected, 0], rtol=1e-6)


def test_a_size_comes_from_the_call_and_indices_from_any_integers():
    kernel, x = load(bundle(GRAPH)), np.arange(3, dtype=np.float32)[:, None].repeat(64, 1)
    for col in ([2, 2, 1], np.array([2, 2, 1], np.int32), np.array([2, 2, 1], np.uint8)):
        assert kernel(x=x, col=col, offsets=[0, 2, 2, 3])[:, 0].tolist() == [4, 0, 1]
    assert kernel.bind(x=x)(col=[1], offsets=[0, 1]).sum() == 64


@pytest.mark.parametrize(
    ("col", "message"),
    [([0, 3], r"col\[1\] is 3, but .* size 3"), ([-1, 0], r"col\[0\] is -1"), (floats(0, 1), "must hold integers")],
)
def test_indices_are_checked_bound_or_not(col, message):
    kernel, x = load(bundle(GRAPH)), np.zeros((3, 64), np.float32)
    with pytest.raises(InputError, match=message):
        kernel(x=x, col=col, offsets=[0, 2])
    with pytest.raises(InputError, match=message):
        kernel.bind(col=col)(x=x, offsets=[0, 2])


def test_an_index_into_a_ragged_dimension_stays_in_its_segment():
    op = OTHERS["local gather"]
    with pytest.raises(InputError, match=r"parent\[3\] is 1, but .* size 1"):
        load(bundle(op))(**{**inputs(op, [3, 1]), "parent": [2, 0, 1, 1]})


def test_excluded_terms_are_never_read():
    op = OTHERS["running mean"]
    arrays = inputs(op, [40])
    arrays["x"][20] = np.nan
    result = load(bundle(op))(**arrays)
    assert np.isfinite(result[:20]).all()
    assert_matches(op, result, arrays)


def test_a_million_terms_sum_accurately():
    kernel = load(bundle(operator("segment_reduce", features=16, reduce="mean")))
    np.testing.assert_allclose(kernel(x=np.full((2**20, 16), 0.1, np.float32), offsets=[0, 2**20]), 0.1, rtol=5e-5)


def test_bfloat16_tensors_go_in_and_come_out(tmp_path):
    (tmp_path / "k").write_bytes(bundle(operator("segment_reduce", features=2, dtype="bfloat16")))
    program = """
import torch, ragtune
result = ragtune.load("k")(x=torch.tensor([[1, 2], [3, 4.5]], dtype=torch.bfloat16), offsets=[0, 2])
assert result.dtype == torch.bfloat16 and result.tolist() == [[4, 6.5]]
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
