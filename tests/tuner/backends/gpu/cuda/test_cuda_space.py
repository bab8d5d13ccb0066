"""CUDA's knobs, plans and features."""

import math
import random

import numpy as np
import pytest
from cpus import operator
from expressions import attention
from gpus import every_operator

from ragtune import InputError
from tuner.backends import get_backend
from tuner.backends.gpu.cuda.source import generate

BACKEND = get_backend("cuda")
HOPPER = BACKEND.target_named("sm_90")


def knobs_of(op, target=HOPPER):
    return {knob.name: knob for knob in BACKEND.space(op, target, 1).knobs}


@pytest.mark.parametrize(
    ("fields", "choices"),
    [
        ({}, {"float32"}),
        ({"dtype": "bfloat16", "precision": "float32"}, {"float32"}),
        ({"dtype": "float16"}, {"float32", "float16"}),
        ({"dtype": "bfloat16"}, {"float32", "tf32", "bfloat16"}),
        ({"precision": "int8"}, {"float32", "tf32", "bfloat16", "int8"}),
    ],
)
def test_an_arithmetic_is_offered_only_where_the_precision_permits_it(fields, choices):
    op = operator("linear", in_features=64, out_features=64, **fields)
    knob = knobs_of(op).get("arithmetic")
    assert set(knob.choices if knob else ["float32"]) == choices
    assert "arithmetic" not in knobs_of(op, HOPPER.baseline())


def test_a_product_has_each_kind_of_knob_and_plain_loops_have_none_of_them():
    product = {"block_rows", "block_columns", "warps", "stages", "split", "persistent", "longest_first"}
    assert product <= knobs_of(operator("attention", heads=2, head_dim=64)).keys()
    assert product & knobs_of(operator("layer_norm", features=64)).keys() == {"persistent"}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [4, 256, 576])
def test_the_default_fits_any_device(architecture, dtype, size):
    target = BACKEND.target_named(architecture)
    for op in (operator("attention", heads=2, head_dim=size, dtype=dtype), operator("vgemm", dtype=dtype)):
        for device in (target, target.baseline()):
            space = BACKEND.space(op, device, 1)
            assert space.default in space


def test_the_default_needs_a_prelude_only_for_areas():
    def launches(op, **knobs):
        schedule = BACKEND.space(op, HOPPER, 1).parse(knobs)
        return [each.kernel for each in generate(BACKEND.plan(op, schedule, HOPPER)).plan.launches]

    plain = every_operator()["attention"]
    assert launches(plain) == launches(every_operator()["layer_norm"]) == ["kernel1"]
    assert launches(plain, longest_first=True) == launches(every_operator()["vgemm"]) == ["prelude", "kernel1"]


def test_no_name_of_the_users_reaches_the_source():
    op = attention(
        "secret_p[h,i,j] = softmax(j, secret_x[h] * sum(d, q[i,h,d] * k[j,h,d]))",
        "out[i,h,e] = sum(j, secret_p[h,i,j] * v[j,h,e])",
        secret_x="h",
    )
    assert "secret" not in generate(BACKEND.plan(op, BACKEND.space(op, HOPPER, 1).default, HOPPER)).source


def test_every_schedule_has_the_same_features_and_the_same_useful_work():
    batch, names = [{"offsets": np.array([5, 0, 300])}], set()
    for op in (every_operator(dtype="bfloat16")[name] for name in ("attention", "grouped_matmul", "segment_reduce")):
        space, useful = BACKEND.space(op, HOPPER, 1), set()
        for schedule in (space.sample(random.Random(seed)) for seed in range(6)):
            features = BACKEND.features(op, schedule, HOPPER, 1, batch)
            assert all(map(math.isfinite, features.values()))
            names.add(tuple(features))
            works = BACKEND.work(op, schedule, HOPPER, batch)
            useful.add(round(max(work.useful for work in works if work.arithmetic or op.kind == "segment_reduce")))
        assert len(useful) == 1
    assert len(names) == 1


def test_a_schedule_of_the_first_release_is_still_taken():
    space = BACKEND.space(every_operator(dtype="bfloat16")["linear"], HOPPER, 1)
    old = {"arithmetic": "bfloat16", "threads": 128, "threads_across": 8, "block_rows": 64, "prefetch": True}
    assert space.parse(old | {"vector_bytes": 16, "longest_first": True}) == space.parse({"warps": 4, "block_rows": 64})
    with pytest.raises(InputError, match="there is no knob 'thread'"):
        space.parse({"thread": 128})
    with pytest.raises(InputError, match="does not compile for 'sm_9'"):
        BACKEND.target_named("sm_9")
