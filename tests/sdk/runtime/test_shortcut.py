"""A kernel that records lengths takes the general way, so it is what the shortcut is held to."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from cpus import assert_matches, bundle, inputs, operator
from expressions import OTHERS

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
BAGS = operator(
    "expression",
    dims={"e": "offsets", "n": {"typical": 50}, "d": 4},
    inputs={"w": ["e"], "ids": {"dims": ["e"], "index_into": "n"}, "table": ["n", "d"]},
    compute=["out[b,d] = sum(e, w[e] * table[ids[e],d])"],
)
PAIRS = operator(
    "expression",
    dims={"i": "offsets", "j": "other_offsets"},
    inputs={"x": ["i"], "y": ["j"], "gain": []},
    compute=["out[i] = sum(j, abs(x[i] - y[j])) * gain"],
)
SHORT, LONG = [4, 0, 9], [2, 0, 3] * 2000
CALLS = {
    "linear": (LINEAR, SHORT, ["weight", "bias"]),
    "grouped": (GROUPED, SHORT, ["weight"]),
    "mean": (MEAN, SHORT, []),
    "mean of many": (MEAN, [2, 0, 3] * 50, []),
    "per segment": (SCALED, SHORT, []),
    "bound per segment": (SCALED, SHORT, ["scale"]),
    "bound rows": (SCALED, SHORT, ["x"]),
    "bags": (BAGS, SHORT, []),
    "long bags": (BAGS, LONG, ["table"]),
    "bound indices": (BAGS, SHORT, ["ids"]),
    "two offsets": (PAIRS, {"offsets": SHORT, "other_offsets": [1, 5, 2]}, []),
    "two long offsets": (PAIRS, {"offsets": LONG, "other_offsets": LONG[::-1]}, []),
}


def bound(op, lengths, names):
    arrays = inputs(op, lengths)
    return load(bundle(op)).bind(**{name: arrays.pop(name) for name in names}), arrays


def outcome(kernel, arrays):
    try:
        result = kernel(**arrays)
    except InputError as error:
        return str(error)
    return result.shape, result.dtype, result.tobytes()


def changed(values, at, value):
    copy = values.copy()
    copy[at] = value
    return copy


def variants(values):
    """Some are wrong, and some only unusual."""
    values = np.asarray(values)
    unaligned = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
    unaligned[...] = values
    yield from (unaligned, np.broadcast_to(values, values.shape), values[None], values.tolist(), None)
    yield from (values.astype(dtype) for dtype in (np.float64, bool, values.dtype.newbyteorder()))
    if values.ndim:
        yield from (values[:-1], values[:0], values[0], values[..., :-1], np.concatenate([values, values[-1:]]))
        yield from (np.asfortranarray(values), np.repeat(values, 2, axis=-1)[..., ::2])
    if values.dtype.kind == "i":
        yield from (values.astype(np.uint64), changed(values, 1, -(2**63)), changed(values, -1, 2**32 + values[-1]))
        for dtype, at in itertools.product((np.int32, np.int64), (0, len(values) // 2, -1)):
            for value in (values[at], -1, values.max() + 1, 49, 50):
                yield changed(values, at, value).astype(dtype)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("integers", [np.int64, np.int32])
def test_the_usual_call_takes_it_and_is_right(call, integers, monkeypatch):
    op, lengths, _ = CALLS[call]
    kernel, arrays = bound(*CALLS[call])
    expected = kernel(**arrays, out=np.full_like(kernel(**arrays), np.nan))
    monkeypatch.delattr(Kernel, "_call")
    result = kernel(
        **{name: each.astype(integers) if each.dtype == np.int64 else each for name, each in arrays.items()}
    )
    np.testing.assert_array_equal(result, expected)
    if lengths is SHORT:
        assert_matches(op, result, inputs(op, lengths))


@pytest.mark.parametrize("call", CALLS)
def test_it_refuses_what_the_general_way_refuses_in_the_same_words(call):
    (kernel, arrays), (general, _) = bound(*CALLS[call]), bound(*CALLS[call])
    general.record_lengths()
    changes = [{name: each} for name, values in arrays.items() for each in variants(values)]
    changes += [one | other for one, other in itertools.combinations(changes[::5], 2)]
    refused = 0
    for change in changes:
        expected = outcome(general, arrays | change)
        assert outcome(kernel, arrays | change) == expected, change
        refused += isinstance(expected, str)
    assert 0 < refused < len(changes)


@pytest.mark.parametrize("count", [4, 200, 20_000])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_place_of_a_bad_offset_or_index_is_named_at_any_length(count, dtype):
    kernel = load(bundle(BAGS)).bind(table=np.ones((7, 4), np.float32))
    good = {
        "w": np.ones(count, np.float32),
        "ids": np.full(count, 6, dtype),
        "offsets": np.arange(count + 1, dtype=dtype),
    }
    assert (kernel(**good) == 1).all()
    for name, at, value, message in [
        ("offsets", 0, 1, "offsets must start at 0, not 1"),
        ("offsets", 1, -1, "offsets must not decrease: offsets[1] is -1 after 0"),
        ("offsets", count, 0, f"offsets must not decrease: offsets[{count}] is 0 after {count - 1}"),
        ("ids", count - 1, 7, f"ids[{count - 1}] is 7, but it indexes a dimension of size 7"),
        ("ids", 0, -1, "ids[0] is -1, but it indexes a dimension of size 7"),
    ]:
        assert outcome(kernel, good | {name: changed(good[name], at, value)}) == message


def test_bound_indices_are_held_to_the_table_of_each_call():
    kernel = load(bundle(OTHERS["neighbour sum"])).bind(col=[2, 0])
    assert (kernel(x=np.ones((3, 64), np.float32), offsets=[0, 2]) == 2).all()
    with pytest.raises(InputError, match=r"col\[0\] is 2, but .* size 2"):
        kernel(x=np.ones((2, 64), np.float32), offsets=[0, 2])


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
def test_offsets_that_change_after_their_check_do_not_reach_the_kernel(lengths, monkeypatch):
    kernel, arrays = bound(MEAN, lengths, [])
    expected, runner = kernel(**arrays), kernel.executable.runner
    run = runner._run

    def change_then_run(frame):
        arrays["offsets"][:] = 0
        return run(frame)

    monkeypatch.setattr(runner, "_run", change_then_run)
    np.testing.assert_array_equal(kernel(**arrays), expected)
    assert not arrays["offsets"].any()


def test_tensors_take_it_too_and_are_checked(tmp_path):
    (tmp_path / "bags").write_bytes(bundle(BAGS))
    program = """
import pytest, torch, ragtune
kernel = ragtune.load("bags").bind(table=torch.ones(7, 4))
ids, offsets = torch.full([9000], 6, dtype=torch.int32), torch.arange(0, 9001, 2, dtype=torch.int32)
with pytest.raises(ragtune.InputError, match="is 7, but it indexes"):
    kernel(w=torch.ones(9000), ids=ids + 1, offsets=offsets)
del ragtune.Kernel._call
assert kernel(w=torch.ones(9000), ids=ids, offsets=offsets).equal(torch.full([4500, 4], 2.0))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
