import math
import random

import numpy as np
import pytest

from benchmarks.replay.subjects import SUBJECTS
from ragtune import Workload
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.backends.cpu.accounting import work_of
from tuner.backends.cpu.tiling import plan_of
from tuner.search import features_of
from tuner.trial import Rates

BACKEND = get_backend("cpu")
TARGET = Target(arch="x86_64", isa="avx512")
LINEAR = {"kind": "linear", "in_features": 64, "out_features": 40}


def features(operator, lengths, threads=1, rates=None, **knobs):
    workload = Workload.parse({"operator": operator, "shapes": {"batches": [lengths]}})
    schedule = BACKEND.space(workload.operator, TARGET, threads).parse(knobs)
    return features_of(workload, TARGET, threads, rates)(schedule)


@pytest.mark.parametrize("target", [TARGET, Target(arch="aarch64", isa="neon")])
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_feature_is_a_finite_number_even_for_empty_batches(name, target):
    operator, rng = SUBJECTS[name].workload.operator, random.Random(0)
    space = BACKEND.space(operator, target, 2)
    for length in (0, 1, 5000):
        batch = {argument: np.full(operator.segments or 3, length) for argument in operator.offsets_arguments}
        with np.errstate(all="raise"):
            found = BACKEND.features(operator, space.sample(rng), target, 2, [batch])
        assert all(type(value) is float and math.isfinite(value) for value in found.values())


@pytest.mark.parametrize("knobs", [{}, {"tile_rows": 8, "tile_vectors": 2, "tail_step": 4, "pack_rows": True}])
def test_issued_operations_agree_with_the_accounting(knobs):
    operator = Workload.parse({"operator": LINEAR, "shapes": {"lengths": [1]}}).operator
    plan = plan_of(operator, BACKEND.space(operator, TARGET, 1).parse(knobs), TARGET)
    [work] = work_of(plan, {"offsets": np.array([7, 14])})
    found = features(LINEAR, [7, 14], **knobs)
    assert found["issued_share"] == pytest.approx(work.computed / work.useful)
    assert found["wasted_share"] == pytest.approx(8 / 40)


def test_tails_follow_the_lengths():
    whole, ragged = (features(LINEAR, each, fuse_tokens=False, tile_rows=6) for each in ([12, 18], [4, 5]))
    assert (whole["tail_share"], ragged["tail_share"]) == (0, pytest.approx(ragged["issued_share"]))


def test_one_long_sequence_in_one_piece_leaves_a_thread_idle():
    attention = {"kind": "attention", "heads": 1, "head_dim": 64}
    coarse, fine = (features(attention, [700, 5], 2, row_block=rows) for rows in (768, 48))
    assert coarse["idle_share"] > 0.9 * coarse["cycles_share"] > 10 * fine["idle_share"]


def test_the_roofline_follows_the_measured_rates():
    slow, fast = (features(LINEAR, [100], rates=Rates(4e10, read)) for read in (1e10, 4e10))
    assert fast["intensity_roofline"] == 4 * slow["intensity_roofline"] == fast["intensity"]
