"""What any schedule's Triton source computes: in the interpreter, or on `GPU_UNDER_TEST`."""

import functools
import os
import random

import numpy as np
import pytest
from cpus import assert_matches, inputs, operator
from expressions import ATTENTIONS, OTHERS, RandomExpression, expression
from gpus import batches, check, every_operator, kernel, run
from typed_expressions import TypedExpression, on_a_grid

full = functools.partial(pytest.param, marks=pytest.mark.full)
OPERATORS = every_operator()
RANDOM_CASES = int(os.environ.get("RANDOM_GPU_EXPRESSIONS", "8"))
DECODING = operator("attention", heads=2, kv_heads=1, head_dim=40, cross=True, causal=True, lse=True)
SMALL = {"block_rows": 16, "block_columns": 16, "warps": 1}


@pytest.mark.parametrize(
    ("op", "knobs"),
    [
        (OPERATORS["grouped_matmul"], SMALL | {"group_rows": 4, "persistent": 1}),
        (OPERATORS["grouped_matmul"], SMALL | {"group_rows": 4, "longest_first": True}),
        (operator("linear", in_features=1100, out_features=24, bias=True, precision="int8"), {"split": 4}),
        (every_operator(precision="bfloat16")["linear"], {"pack_rows": True, "fuse_tokens": False}),
        (DECODING, {"split": 4}),
        full(DECODING, {"head_block": 16, "value_block": 16, "longest_first": True, "persistent": 2}),
        (OPERATORS["segment_reduce"], {"split": 4, "longest_first": True}),
        (operator("segment_reduce", features=5, reduce="mean"), {"split": 8}),
        (OPERATORS["layer_norm"], {"loop_warps": 1, "loop_elements": 4}),
        full(OPERATORS["layer_norm"], {"fuse_stages": False}),
    ],
    ids=lambda each: getattr(each, "kind", None) or "-".join(each),
)
def test_each_kind_of_knob_keeps_the_results(op, knobs):
    check(op, kernel(op, "cuda", **knobs), batches(op, (1, 17, 0, 70))[-2:])


@pytest.mark.parametrize(
    ("segments", "longest_first"), [(70, False), (130, True), full(1025, False), full(1024, True), full(1025, True)]
)
def test_blocks_find_their_segments_among_many(segments, longest_first):
    op = expression({"i": "offsets"}, {"x": "i"}, "out[i] = x[i] + b + len(i)")
    lengths = np.random.default_rng(segments).choice([0, 1, 16, 70], segments, p=[0.7, 0.2, 0.08, 0.02])
    check(op, kernel(op, "cuda", ragged_block=4, longest_first=longest_first), [lengths])


def test_a_scatter_merges_runs_that_do_not_fill_their_blocks():
    inputs_of = {"x": "id", "to": {"dims": ["i"], "index_into": "n"}, "like": "n"}
    op = expression({"i": "offsets", "d": 3, "n": {"typical": 7}}, inputs_of, "out[to[i],d] += x[i,d] * like[0]")
    arrays = inputs(op, [60, 0, 45])
    assert_matches(op, run(kernel(op, "cuda", loop_warps=1), arrays), arrays)


def _lengths(rng):
    return [rng.choice([0, 1, 2, 7, 16, 17, 33, 70]) for _ in range(4)]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3 * RANDOM_CASES))
def test_operators_match_under_random_schedules(seed):
    rng = random.Random(seed)
    types = rng.choice(
        [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"precision": "bfloat16"}, {"precision": "int8"}]
    )
    op = rng.choice([*every_operator(**types).values()] * 2 + [*ATTENTIONS.values(), *OTHERS.values()])
    check(op, kernel(op, "cuda", seed), batches(op, _lengths(rng)))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_expressions_match_under_random_schedules(seed):
    op = RandomExpression(seed).operator
    check(op, kernel(op, "cuda", seed), batches(op, _lengths(random.Random(seed))))


@pytest.mark.parametrize("seed", [seed if seed == 1 else full(seed) for seed in range(RANDOM_CASES)])
def test_random_integers_ranks_and_scatters_match_under_random_schedules(seed):
    op = TypedExpression(seed).operator
    check(op, kernel(op, "cuda", seed), batches(op, _lengths(random.Random(seed))), on_a_grid)
