"""The shared lowering, really run: on PoCL, or on this machine's first OpenCL GPU."""

import os
import random

import numpy as np
import pytest
from cpus import assert_matches, inputs, operator
from expressions import ATTENTIONS, OTHERS, RandomExpression
from gpus import batches, check, every_operator, kernel, run

OPERATORS = every_operator()
RANDOM_CASES = int(os.environ.get("RANDOM_GPU_EXPRESSIONS", "8"))


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_matches_the_reference(name):
    op = OPERATORS[name]
    check(op, kernel(op, "opencl"), batches(op))


@pytest.mark.parametrize(("name", "dtype"), [("layer_norm", "float16"), ("linear", "bfloat16")])
def test_16_bit_types_need_no_extension(name, dtype):
    op = every_operator(dtype=dtype)[name]
    check(op, kernel(op, "opencl"), batches(op))


@pytest.mark.parametrize("name", ["late interaction", "neighbour sum", "convolution"])
def test_expressions_match(name):
    check(OTHERS[name], kernel(OTHERS[name], "opencl"), batches(OTHERS[name]))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("where", "qkv")
def test_nan_stays_in_its_own_sequence_and_out_of_earlier_rows(where, poison):
    op = OPERATORS["attention"]
    arrays = inputs(op, [7, 70, 5])
    clean = run(kernel(op, "opencl"), arrays)
    arrays[where][40] = poison
    result, reached = run(kernel(op, "opencl"), arrays), slice(40, 41 if where == "q" else 77)
    assert not np.isfinite(result[reached]).any()
    result[reached] = clean[reached]
    np.testing.assert_allclose(result, clean, atol=1e-5)


def test_nan_in_a_product_stays_out_of_the_rows_that_exclude_it():
    op = OPERATORS["trmm"]
    arrays = inputs(op, [20])
    arrays["b"].reshape(20, 20)[12] = np.nan
    result = run(kernel(op, "opencl"), arrays)
    assert np.isfinite(result[:12]).all()
    assert_matches(op, result, arrays)


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_large_scores_do_not_overflow(size):
    op = OPERATORS["attention"]
    arrays = inputs(op, [70, 9])
    arrays["q"] *= size
    arrays["k"] *= size
    assert_matches(op, run(kernel(op, "opencl"), arrays), arrays)


@pytest.mark.parametrize("segments", [129, 1024, 1025])
def test_the_prelude_maps_more_segments_than_it_has_threads_or_sorts(segments):
    op, rng = OPERATORS["vgemm"], np.random.default_rng(segments)
    lengths = {name: rng.choice([0, 1, 3, 70], segments, p=[0.5, 0.3, 0.19, 0.01]) for name in op.offsets_arguments}
    check(op, kernel(op, "opencl"), [lengths])


@pytest.mark.full
@pytest.mark.parametrize("name", ["alibi", "blocks", "softmax by hand"])
def test_attentions_match_under_random_schedules(name):
    op = (ATTENTIONS | OTHERS)[name]
    check(op, kernel(op, "opencl", random.Random(name).getrandbits(30)), batches(op))


@pytest.mark.full
def test_a_head_that_does_not_fit_shared_memory_is_taken_in_parts():
    op = operator("attention", heads=1, head_dim=75, cross=True, window=40)
    check(op, kernel(op, "opencl", head_block=32, value_block=32), batches(op))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_expressions_match_under_random_schedules(seed):
    rng, op = random.Random(seed), RandomExpression(seed).operator
    check(op, kernel(op, "opencl", seed), batches(op, [rng.choice([0, 1, 2, 7, 16, 17, 33, 70]) for _ in range(4)]))
