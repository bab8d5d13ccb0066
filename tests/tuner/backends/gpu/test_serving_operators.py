"""Whole operators that use types, ranks, scatters and pages."""

import math
import os
import random

import numpy as np
import pytest
from cpus import operator
from expressions import expression
from gpus import BACKEND, batches, bundle, check, kernel, target
from typed_expressions import TypedExpression, on_a_grid

from ragtune import Workload
from tuner.backends import get_backend
from tuner.trial import Measurement
from workers.measuring import Measurer, Task

RANDOM_CASES = int(os.environ.get("RANDOM_GPU_EXPRESSIONS", "12"))
COLUMN = {"dims": ["i"], "index_into": "n"}


def over_rows(*compute, x="id", col=COLUMN, **fields):
    dims = {"i": "offsets", "j": "offsets", "d": 8, "k": 2, "n": {"typical": 30}}
    return expression(dims, {"x": x, "col": col, "table": "nd"}, *compute, **fields)


ATTENTION = {"heads": 4, "kv_heads": 2, "head_dim": 16}
EXTENDED = {
    "x is bfloat16": over_rows("out[i,d] = x[i,d]", x={"dims": ["i", "d"], "dtype": "bfloat16"}),
    "weight is int8": operator(
        "grouped_matmul", groups=3, in_features=64, out_features=24, weights="int8", group_size=32
    ),
    "weight is int4": operator("linear", in_features=256, out_features=40, weights="int4", bias=True),
    "a tuple of outputs": over_rows("out[i,d] = x[i,d]", outputs=["out"]),
    "the function cos": over_rows("out[i,d] = cos(x[i,d])"),
    "argmax": over_rows("out[b,d] = argmax(i, x[i,d])"),
    "topk": operator("moe", experts=6, top_k=2, features=16, hidden=24),
    "gate is int4": operator("moe", experts=9, top_k=3, features=32, hidden=16, weights="int4", group_size=16),
    "logsumexp": operator("attention", lse=True, softcap=3.0, window=[9, 2], **ATTENTION),
    "scatter-add": over_rows("out[col[i],d] += x[i,d]"),
    "a write in place": over_rows("out[col[i],d] = x[i,d]"),
    "skipped indices": over_rows("out[i,d] = table[col[i],d]", col=COLUMN | {"skip": -1}),
    "a table of pages": operator("paged_attention", page_size=16, cache_dtype="bfloat16", **ATTENTION),
}
PLAIN = {
    "embedding_bag": operator("embedding_bag", features=24, rows=50, weighted=True, reduce="mean"),
    "softcap": operator("attention", softcap=3.0, window=[9, 2], **ATTENTION),
    "integer intermediates": over_rows(
        "m[i,j] = j <= i",
        "gap[i,j] = i - j + col[j]",
        "far[i] = max(j, col[j] * 3, j < i) - min(j, -col[j]) + sum(j, col[j])",
        "out[i,d] = sum(j, m[i,j] * x[j,d] * gap[i,j]) + max(j, gap[i,j] * m[i,j] * x[j,d]) + far[i]",
    ),
}
ALL = EXTENDED | PLAIN


@pytest.mark.full
@pytest.mark.parametrize("name", ALL)
def test_each_matches_the_reference_and_compiles_for_cuda(name):
    cuda, op = get_backend("cuda"), ALL[name]
    check(op, kernel(op, "cuda"), batches(op, (1, 17, 40)))
    hopper = cuda.target_named("sm_90")
    assert cuda.build(op, cuda.space(op, hopper, 1).default, hopper, 1)


@pytest.mark.parametrize("name", ALL)
def test_each_has_features_work_and_a_description(name):
    op, device = ALL[name], target("opencl")
    lengths = [dict.fromkeys(op.offsets_arguments, np.array([40, 0, 300]))]
    schedule = BACKEND.space(op, device, 1).default
    assert all(map(math.isfinite, BACKEND.features(op, schedule, device, 1, lengths).values()))
    assert all(0 < each.useful <= each.computed for each in BACKEND.work(op, schedule, device, lengths))
    assert "kernel1:" in BACKEND.describe(op, schedule, device)


@pytest.mark.full
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", ALL)
def test_each_matches_the_reference_on_opencl(name, seed):
    check(ALL[name], kernel(ALL[name], "opencl", seed), batches(ALL[name]))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["weight is int4", "topk", "logsumexp", "a write in place", "a table of pages", "sized"]
)
def test_a_board_checks_and_times_it(name):
    sized = expression({"i": "offsets", "n": {"typical": 30}}, {"w": [], "col": COLUMN}, "out[col[i]] += w")
    op = EXTENDED.get(name, sized)
    lengths = [dict.fromkeys(op.offsets_arguments, length) for length in (3, 20)]
    workload = Workload.parse({"operator": op.canonical(), "shapes": {"batch_size": 2, "lengths": lengths}})
    with Measurer() as measurer:
        outcome = measurer.measure(Task(workload, target("opencl")), bundle(op, "opencl"))
    assert isinstance(outcome, Measurement), outcome


@pytest.mark.full
@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_typed_expressions_match_under_random_schedules(seed):
    rng, op = random.Random(seed), TypedExpression(seed).operator
    lengths = [rng.choice([0, 1, 2, 7, 16, 17, 70]) for _ in range(4)]
    check(op, kernel(op, "opencl", seed), batches(op, lengths), on_a_grid)
