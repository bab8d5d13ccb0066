"""What the default schedules' Triton source computes: in the interpreter, or on `GPU_UNDER_TEST`."""

import functools

import numpy as np
import pytest
from cpus import assert_matches, inputs, operator
from expressions import ATTENTIONS, OTHERS, expression
from gpus import batches, check, check_as_a_board_does, every_operator, kernel, run

full = functools.partial(pytest.param, marks=pytest.mark.full)
LENGTHS = (1, 17, 70)


def serving(**types):
    return {
        "paged_attention": operator(
            "paged_attention", heads=2, kv_heads=1, head_dim=24, page_size=4, lse=True, **types
        ),
        "moe": operator("moe", experts=4, top_k=2, features=16, hidden=8, **types),
        "embedding_bag": operator("embedding_bag", features=20, rows=50, weighted=True, **types),
        "int4 weights": operator("linear", in_features=96, out_features=21, weights="int4", group_size=32, **types),
    }


OPERATORS = every_operator() | serving()
TYPES = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32 in bfloat16": {"precision": "bfloat16"},
    "float32 in int8": {"precision": "int8"},
}


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_matches_the_reference(name):
    op = OPERATORS[name]
    check(op, kernel(op, "cuda"), batches(op, LENGTHS))


@pytest.mark.parametrize(
    ("name", "types", "arithmetic"),
    [
        ("linear", "bfloat16", "bfloat16"),
        ("linear", "float16", "float16"),
        ("linear", "float32 in bfloat16", "tf32"),
        ("linear", "float32 in int8", "int8"),
        ("grouped_matmul", "float32 in int8", "int8"),
        ("attention", "bfloat16", "bfloat16"),
        full("attention", "float16", "float16"),
        full("attention", "float32 in bfloat16", "tf32"),
        full("trmm", "float32 in bfloat16", "bfloat16"),
    ],
)
def test_each_arithmetic_passes_a_boards_check(name, types, arithmetic):
    op = every_operator(**TYPES[types])[name]
    check_as_a_board_does(op, kernel(op, "cuda", arithmetic=arithmetic))


@pytest.mark.full
@pytest.mark.parametrize("types", [None, "bfloat16"])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_default_passes_a_boards_check(name, types):
    op = (every_operator(**TYPES.get(types, {})) | serving(**TYPES.get(types, {})))[name]
    check_as_a_board_does(op, kernel(op, "cuda"))


@pytest.mark.parametrize("name", [name if name == "late interaction" else full(name) for name in ATTENTIONS | OTHERS])
def test_expressions_match(name):
    op = (ATTENTIONS | OTHERS)[name]
    check(op, kernel(op, "cuda"), batches(op, LENGTHS))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["v", full("k"), full("q")])
def test_nan_stays_in_its_own_sequence_and_out_of_earlier_rows(where, poison):
    op = operator("attention", heads=1, head_dim=24, causal=True)
    arrays = inputs(op, [7, 20, 5])
    clean = run(kernel(op, "cuda"), arrays)
    arrays[where][15] = poison
    result, reached = run(kernel(op, "cuda"), arrays), slice(15, 16 if where == "q" else 27)
    assert not np.isfinite(result[reached]).any()
    result[reached] = clean[reached]
    np.testing.assert_allclose(result, clean, atol=1e-5)


@pytest.mark.parametrize("split", [1, 2])
def test_large_and_equal_scores_are_weighed_alike(split):
    op = operator("attention", heads=1, head_dim=16)
    arrays = inputs(op, [50, 9])
    arrays["q"][:], arrays["k"][:] = 2.0**40, 2.0**20
    assert_matches(op, run(kernel(op, "cuda", split=split), arrays), arrays)


def test_a_gelu_in_16_bits_is_far_closer_than_their_rounding():
    op = expression({"i": "offsets"}, {"x": "i"}, "out[i] = gelu(x[i])", precision="bfloat16")
    exact = expression({"i": "offsets"}, {"x": "i"}, "out[i] = gelu(x[i])")
    x = np.concatenate([np.linspace(-9, 9, 5001), [-3e38, 3e38, -50, 50, np.nan]]).astype(np.float32)
    found, wanted = (kernel(each, "cuda")(x=x, offsets=[0, len(x)]) for each in (op, exact))
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=3e-6)


def test_pow_has_the_special_cases_of_c():
    op = expression({"i": "offsets"}, {"x": "i", "y": "i"}, "out[i] = pow(x[i], y[i])")
    values = np.array([0, -0.0, 1, -1, 0.5, -2, 3, -3, 2.5, 1e30, np.inf, -np.inf, np.nan], np.float32)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        wanted = np.power(x.astype(float), y.astype(float)).astype(np.float32)
    np.testing.assert_allclose(kernel(op, "cuda")(x=x, y=y, offsets=[0, len(x)]), wanted, rtol=1e-6)
