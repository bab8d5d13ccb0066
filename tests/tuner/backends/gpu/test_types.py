"""Integers, functions and gathers on OpenCL, at the values where C and a GPU's arithmetic differ from the language."""

import itertools

import numpy as np
import pytest
import scipy.special
from cpus import assert_matches, inputs, operator
from expressions import expression
from gpus import BACKEND, batches, check, kernel, kernel_with_arrays, run, sent, target

from ragtune import InputError, load

LOW, HIGH = np.iinfo(np.int64).min, np.iinfo(np.int64).max
HARD = [LOW, LOW + 1, -(2**32), -7, -2, -1, 0, 1, 2, 7, 2**31, 2**53 + 1, 2**62, HIGH]
PAGED = operator("paged_attention", heads=2, kv_heads=1, head_dim=8, page_size=4, lse=True)
BAG = operator("embedding_bag", features=8, rows=20)


def typed(dtype, dims="i"):
    return {"dims": list(dims), "dtype": dtype}


def terms_of(terms, given, dtype, **dims):
    """A result for each term."""
    compute = [f"r{number}[i] = {term}" for number, term in enumerate(terms)]
    outputs = [{"name": f"r{number}", "dtype": dtype} for number in range(len(terms))]
    return expression({"i": "offsets", **dims}, given, *compute, outputs=outputs)


def test_integers_wrap_round_and_a_subscript_that_overflows_reads_zero():
    x, y = np.array(list(itertools.product(HARD, HARD))).T.copy()
    table = np.arange(1, 9, dtype=np.int8)

    def read(at):
        return np.where((at >= 0) & (at < 8), table[at.clip(0, 7)], 0)

    with np.errstate(all="ignore"):
        expected = {
            "x[i] * y[i] - x[i] + step": x * y - x + 3,
            "x[i] // y[i]": x // y,
            "x[i] % y[i]": x % y,
            "x[i] // 7 + x[i] % 7": x // 7 + x % 7,
            "(x[i] + 1 > x[i]) + 2 * (abs(x[i]) < 0) + 4 * (-x[i] == x[i])": (x < HIGH) + 6 * (x == LOW) + 4 * (x == 0),
            "table[abs(x[i])] + table[x[i] * x[i]] + table[x[i] + y[i]]": read(abs(x)) + read(x * x) + read(x + y),
        }
    given = {"x": typed("int64"), "y": typed("int64"), "step": typed("int32", ""), "table": typed("int8", "d")}
    loaded = kernel(terms_of(list(expected), given, "int64", d=8), "opencl")
    results = loaded(x=x, y=y, step=3, table=table, offsets=[0, len(x)])
    for (term, values), found in zip(expected.items(), results, strict=True):
        np.testing.assert_array_equal(found, values, term)


@pytest.mark.full
@pytest.mark.parametrize("row_team", [1, 32])
def test_reductions_of_integers_are_exact(row_team):
    compute = [f"{op}s[b] = {op}(i, t[i], keep[i])" for op in ("sum", "max", "min")]
    outputs = [{"name": f"{op}s", "dtype": "int64"} for op in ("sum", "max", "min")]
    op = expression({"i": "offsets"}, {"t": typed("int64"), "keep": typed("bool")}, *compute, outputs=outputs)
    rng, offsets = np.random.default_rng(0), np.array([0, 0, 2, 4, 5, 300])
    t, keep = rng.choice(HARD, 300), rng.random(300) < 0.5
    t[:5], keep[:5] = [LOW, LOW, 5, 6, HIGH], [True, True, False, False, True]
    results = run(kernel(op, "opencl", row_team=row_team), {"t": t, "keep": keep, "offsets": offsets})
    kept = [t[start:stop][keep[start:stop]] for start, stop in itertools.pairwise(offsets)]
    for found, reduce in zip(results, (np.sum, np.max, np.min), strict=True):
        assert found.tolist() == [reduce(each) if len(each) else 0 for each in kept]


@pytest.mark.full
def test_results_take_the_nearest_value_that_their_type_holds():
    dtypes = ("int8", "uint8", "int32", "int64", "bool")
    outputs = [{"name": f"as_{dtype}", "dtype": dtype} for dtype in dtypes]
    op = expression({"i": "offsets"}, {"x": "i"}, *(f"as_{dtype}[i] = x[i]" for dtype in dtypes), outputs=outputs)
    x = np.array([-np.inf, -3e9, -128.5, -0.5, 0, 0.5, 127.9, 255, 256, 3e9, 1e30], np.float32)
    *integers, flags = run(kernel(op, "opencl"), {"x": x, "offsets": np.array([0, len(x)])})
    whole = np.floor(x.astype(float)).clip(-(2**62), 2**62).astype(np.int64)
    for found, dtype in zip(integers, dtypes, strict=False):
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
    np.testing.assert_array_equal(flags, x != 0)


def test_functions_match_numpy_far_from_zero_too():
    x = np.concatenate([np.linspace(-30, 30, 241), np.arange(0, 49_000, 49), [-1e30, 1e30, np.nan]]).astype(np.float32)
    wide = x.astype(float)
    with np.errstate(all="ignore"):
        expected = {
            "sin(x[i])": np.sin(wide),
            "cos(x[i])": np.cos(wide),
            "floor(x[i] / 49)": np.floor(wide / 49),
            "int(x[i])": np.fmin(np.fmax(np.floor(wide), -(2**62)), 2**62),
            "pow(x[i], 0.3)": wide**0.3,
            "pow(-1.0, x[i])": (-1) ** wide,
            "sigmoid(x[i])": scipy.special.expit(wide),
            "silu(x[i])": wide * scipy.special.expit(wide),
            "gelu(x[i])": wide * scipy.special.ndtr(wide),
        }
    results = kernel(terms_of(list(expected), {"x": "i"}, "float32"), "opencl")(x=x, offsets=[0, len(x)])
    for (term, values), found in zip(expected.items(), results, strict=True):
        np.testing.assert_allclose(found, values, rtol=2e-6, atol=1e-6, err_msg=term)


def attended(q, k, v):
    """The last query lines up with the last key."""
    scores = np.einsum("ihd,jd->ihj", q, k[:, 0]) / np.sqrt(8)
    scores = np.where(np.tri(len(q), len(k), len(k) - len(q), bool)[:, None], scores, -np.inf)
    with np.errstate(all="ignore"):
        lse = scipy.special.logsumexp(scores, 2)
        return np.nan_to_num(np.exp(scores - lse[..., None])) @ v[:, 0], lse


def test_pages_on_the_device_that_are_outside_the_pool_or_the_table_read_as_zeros():
    loaded, arrays = kernel(PAGED, "opencl"), inputs(PAGED, {"offsets": [3, 5], "kv_offsets": [16, 3]})
    pool, table = len(arrays["k_cache"]), np.array([[2, 2**32 + 1, -1], [0, 2**40, -7]])
    out, lse = loaded(**arrays | {"block_table": sent(loaded, table)})
    k, v = (np.concatenate([arrays[name], np.zeros((1, 4, 1, 8))]) for name in ("k_cache", "v_cache"))
    first = attended(arrays["q"][:3], *(each[[2, pool, pool, pool]].reshape(16, 1, 8) for each in (k, v)))
    second = attended(arrays["q"][3:], k[0, :3], v[0, :3])
    for found, *expected in zip((out, lse), first, second, strict=True):
        np.testing.assert_allclose(found.get(), np.concatenate(expected), atol=1e-5)
    assert np.isneginf(lse.get()[3:5]).all()


def test_pages_in_the_cpus_memory_are_checked_though_the_queries_offsets_are_on_the_device():
    loaded, arrays = kernel(PAGED, "opencl"), inputs(PAGED, {"offsets": [1, 2], "kv_offsets": [16, 9]})
    mixed = arrays | {"offsets": sent(loaded, arrays["offsets"])}
    assert_matches(PAGED, loaded(**mixed), arrays)
    arrays["block_table"][1, 2] = 99
    with pytest.raises(InputError, match=r"block_table\[1, 2\] is 99"):
        loaded(**mixed)


@pytest.mark.full
def test_an_infinity_in_one_column_of_a_page_stays_out_of_earlier_queries():
    """The block's first thread does not have that column. PoCL once sent all the others its way in this library."""
    op = operator("paged_attention", heads=4, kv_heads=2, head_dim=16, page_size=16, lse=True)
    baseline, arrays = target("opencl").baseline(), inputs(op, {"offsets": [4], "kv_offsets": [3]})
    loaded = load(BACKEND.build(op, BACKEND.space(op, baseline, 1).default, baseline, 1), device="opencl")
    clean, _ = run(loaded, arrays)
    arrays["v_cache"][:, 2, :, 5] = np.inf
    out, _ = run(loaded, arrays)
    np.testing.assert_allclose(out[:3], clean[:3], atol=1e-5)
    assert np.isinf(out[3, :, 5]).all()


@pytest.mark.parametrize("backend", ["opencl", pytest.param("cuda", marks=pytest.mark.full)])
def test_bind_view_reads_a_table_on_the_device_as_it_is_at_each_call(backend):
    loaded, arrays = kernel_with_arrays(BAG, backend), inputs(BAG, [3, 0, 9])
    values = arrays.pop("table")
    table, doubled = sent(loaded, values), sent(loaded, 2 * values)
    viewing, copying = loaded.bind_view(table=table), loaded.bind(table=table)
    if backend == "cuda":
        table.data.copy_from_device_async(doubled.data, values.nbytes)
    else:
        table[:] = doubled
    assert_matches(BAG, viewing(**arrays), arrays | {"table": 2 * values})
    assert_matches(BAG, copying(**arrays), arrays | {"table": values})
    with pytest.raises(InputError, match="bind_view needs table in the device's memory"):
        loaded.bind_view(table=values)


@pytest.mark.full
@pytest.mark.parametrize("knobs", [{}, {"value_block": 16, "block_rows": 16, "threads": 32}], ids=str)
def test_logsumexp_comes_out_of_the_online_softmax_at_large_scores(knobs):
    op = operator("attention", heads=2, head_dim=40, lse=True, cross=True, window=[20, 3])
    loaded = kernel(op, "opencl", **knobs)
    check(op, loaded, batches(op))
    check(op, loaded, batches(op)[-1:], lambda arrays: arrays | {"q": np.round(arrays["q"] * 4) * 1024})
