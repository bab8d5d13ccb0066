"""Calls with scalars, sizes by name, pages, int4 and views."""

import json
import zipfile
from io import BytesIO

import numpy as np
import pytest
from cpus import bundle, inputs, operator
from expressions import expression

from ragtune import InputError, load

X = np.arange(6, dtype=np.float32).reshape(3, 2)
SCALARS = {"x": "id", "scale": "", "shift": {"dims": [], "dtype": "int8"}, "on": {"dims": [], "dtype": "bool"}}
SCALED = expression({"i": "offsets", "d": 2}, SCALARS, "y[i,d] = where(on, x[i,d] * scale + shift, 0)", outputs=["y"])
INDICES = {"dims": ["i"], "index_into": "n", "skip": -1}
SCATTER = expression(
    {"i": "offsets", "d": 2, "n": {"typical": 9}}, {"x": "id", "col": INDICES}, "y[col[i],d] += x[i,d]"
)
PAGED = operator("paged_attention", heads=1, head_dim=8, page_size=4)
BAGS = operator("embedding_bag", features=2, rows=3)


@pytest.mark.parametrize("scale", [2, 2.0, np.float64(2), np.array(2, np.float32)])
def test_a_scalar_is_a_plain_number_and_outputs_give_a_tuple(scale):
    kernel = load(bundle(SCALED))
    for call in (kernel.bind(scale=scale), lambda **rest: kernel(scale=scale, **rest)):
        (y,) = call(x=X, shift=-1, on=True, offsets=[0, 3])
        assert y.tolist() == (2 * X - 1).tolist()


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"shift": 128}, "shift is int8: a whole number from -128 to 127, not 128"),
        ({"shift": 0.5}, "shift is int8: a whole number"),
        ({"on": 2}, "on is bool"),
        ({"scale": 1e39}, "too large for float32"),
        ({"scale": "2"}, "scale must be a NumPy or DLPack array"),
        ({"x": 2.0}, "x must be a NumPy or DLPack array"),
    ],
)
def test_a_number_that_its_type_cannot_hold_is_refused(given, problem):
    with pytest.raises(InputError, match=problem):
        load(bundle(SCALED))(**{"x": X, "scale": 1, "shift": 0, "on": True, "offsets": [0, 3], **given})


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "n is missing: no input gives this size"),
        ({"n": -1}, "n is a size"),
        ({"n": 2.5}, "n is a size"),
        ({"n": 2}, r"col\[2\] is 2, but it indexes a dimension of size 2"),
        ({"n": 3, "col": [0, -2, 1]}, r"col\[1\] is -2"),
        ({"n": 3, "out": np.zeros((4, 2), np.float32)}, r"out must have shape \[3, 2\]"),
    ],
)
def test_a_scatters_size_and_indices_are_checked(given, problem):
    with pytest.raises(InputError, match=problem):
        load(bundle(SCATTER))(**{"x": X, "col": [0, -1, 2], "offsets": [0, 3], **given})


def test_only_the_pages_that_a_sequence_uses_are_checked():
    kernel, arrays = load(bundle(PAGED)), inputs(PAGED, {"offsets": [1, 1], "kv_offsets": [9, 5]})
    expected, table, pages = kernel(**arrays), arrays.pop("block_table"), len(arrays["k_cache"])
    table[1, 2] = 10**12
    np.testing.assert_array_equal(kernel(**arrays, block_table=table), expected)
    with pytest.raises(
        InputError, match=r"block_table\[0\] has 2 pages of 4, but kv_offsets gives that segment 9 rows"
    ):
        kernel(**arrays, block_table=table[:, :2])
    for wrong in (-1, pages):
        table[1, 1] = wrong
        for call in (kernel.bind(block_table=table), lambda **rest: kernel(block_table=table, **rest)):
            with pytest.raises(InputError, match=rf"block_table\[1, 1\] is {wrong}, but it indexes .* size {pages}"):
                call(**arrays)


def test_int4_that_does_not_fit_is_refused_with_its_place():
    op = operator("linear", in_features=16, out_features=4, weights="int4", group_size=8)
    kernel, arrays = load(bundle(op)), inputs(op, [2])
    arrays["weight"][3, 5] = 8
    for call in (lambda: kernel(**arrays), lambda: kernel.bind(weight=arrays["weight"])):
        with pytest.raises(InputError, match=r"weight\[3, 5\] is 8, but int4 is from -8 to 7"):
            call()


def test_bind_copies_and_bind_view_sees_later_changes():
    kernel, table = load(bundle(BAGS)), X.copy()
    copied, viewed = kernel.bind(table=table), kernel.bind_view(table=table)
    table[1] = 50
    del table
    assert copied(indices=[1], offsets=[0, 1]).tolist() == [[2, 3]]
    assert viewed(indices=[1], offsets=[0, 1]).tolist() == [[50, 50]]


def test_a_view_of_indices_is_checked_at_each_call():
    indices = np.array([0, 1])
    kernel = load(bundle(BAGS)).bind_view(table=X, indices=indices)
    assert kernel(offsets=[0, 2]).tolist() == [[2, 4]]
    indices[1] = 10**9
    with pytest.raises(InputError, match=r"indices\[1\] is 1000000000"):
        kernel(offsets=[0, 2])


def test_a_result_may_be_written_over_a_view():
    table = X.copy()
    load(bundle(BAGS)).bind_view(table=table)(indices=[2, 1, 0], offsets=[0, 1, 2, 3], out=table)
    assert table.tolist() == X[::-1].tolist()


@pytest.mark.parametrize("given", [{"table": X[::-1]}, {"indices": np.zeros(2, np.int32)}, {"indices": [0]}])
def test_bind_view_refuses_what_it_would_have_to_copy(given):
    with pytest.raises(InputError, match=next(iter(given))):
        load(bundle(BAGS)).bind_view(**given)


def test_only_a_bundle_that_needs_format_3_has_its_fields():
    def manifest(op):
        return json.loads(zipfile.ZipFile(BytesIO(bundle(op))).read("manifest.json"))

    assert [manifest(op)["format_version"] for op in (SCALED, SCATTER, PAGED)] == [3, 3, 3]
    old = manifest(operator("segment_reduce", features=4))
    assert old["format_version"] == 1
    assert set(old["signature"]["inputs"][0]) == {"name", "dtype", "layout", "dims", "index_into", "constant"}


def test_a_cache_is_written_in_place_while_another_result_is_new():
    compute = "twice[i,d] = 2 * x[i,d]", "cache[col[i],d] = x[i,d]"
    kernel = load(bundle(expression(SCATTER.dims, SCATTER.inputs, *compute, outputs=["twice", "cache"])))
    arrays, cache = {"x": X, "col": [3, -1, 0], "offsets": [0, 3]}, np.full((4, 2), 9, np.float32)
    twice, same = kernel(**arrays, out=(None, cache))
    assert same is cache and cache.tolist() == [[4, 5], [9, 9], [9, 9], [0, 1]] and twice.tolist() == (2 * X).tolist()
    with pytest.raises(InputError, match="give cache in out"):
        kernel(**arrays)
    with pytest.raises(InputError, match=r"cache must have shape \[n, 2\], not \[2, 2, 2\]"):
        kernel(**arrays, out=(None, cache.reshape(2, 2, 2)))
