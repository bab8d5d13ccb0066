"""Tiny segments side by side in the lanes."""

import random

import numpy as np
import pytest
from cpus import BACKEND, HOST, TARGETS, check, check_as_a_board_does, operator, schedule_for
from expressions import expression

MASKED = [target for target in TARGETS if target.isa in ("avx512", "avx2")]
FORMS = {
    "sum": "out[b,h,d] = sum(i, x[i,h,d] * w[i]) * g[d] + q[b,h,d]",
    "softmax": "out[i,h,d] = softmax(i, x[i,h,d])",
    "masked mean": "out[b,h,d] = mean(i, x[i,h,d], i > 1 and i % 3 != 1)",
    "extremes": "out[b,d] = max(i, x[i,0,d]) - min(i, x[i,0,0] * i, i < 3) / (1 + len(i))",
    "centred": "out[i,h,d] = (x[i,h,d] - mean(i, x[i,h,d])) * g[d] + d",
    "masked softmax": "out[i] = softmax(i, w[i] + x[i,0,0] * q[b,0,0], i > 0)",
    "transposed": "out[b,d,h] = sum(i, tanh(x[i,h,d]))",
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))]
pytestmark = pytest.mark.skipif(not MASKED, reason="it needs masked loads")


def is_in_lanes(op, schedule, target=HOST):
    return "segments in the lanes" in BACKEND.describe(op, schedule, target)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", FORMS)
def test_tiny_segments_among_others_are_right_on_any_threads(form, seed):
    rng = random.Random(f"{form}{seed}")
    h, d = rng.choice([(1, 1), (1, 2), (1, 3), (2, 2), (1, 4), (2, 3), (1, 7), (1, 8)])
    inputs = {"x": "ihd", "w": "i", "g": "d", "q": "bhd"}
    types = rng.choice([{}, {}, {"dtype": "float16"}, {"dtype": "bfloat16"}])
    op, target = expression({"i": "offsets", "h": h, "d": d}, inputs, FORMS[form], **types), rng.choice(MASKED)
    schedule = schedule_for(op, target, tiny_rows=rng.choice([2, 4, 8]))
    assert is_in_lanes(op, schedule, target)
    built = BACKEND.build(op, schedule, target, 2)
    check(op, built, [[], [0], [2], [9, 30], [rng.choice([*range(10), 17]) for _ in range(1501)]])
    check_as_a_board_does(op, built, schedule, target)


@pytest.mark.parametrize(("features", "expected"), [(1, True), (4, True), (64, False)])
def test_the_default_takes_them_where_rows_are_narrow(features, expected):
    op = operator("segment_softmax", features=features)
    assert is_in_lanes(op, schedule_for(op)) == expected


def test_the_cost_model_sees_what_they_gain():
    op, batch = operator("segment_softmax", features=2), {"offsets": np.random.default_rng(0).integers(1, 9, 999)}
    lanes, apart = (BACKEND.features(op, schedule_for(op, tiny_rows=rows), HOST, 1, [batch]) for rows in (8, 0))
    assert lanes["log_all_cycles"] < apart["log_all_cycles"] - 0.5
