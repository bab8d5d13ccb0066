import dataclasses
import math
import random

import numpy as np
import pytest
from cpus import operator
from expressions import ATTENTIONS, OTHERS
from gpus import BACKEND, every_operator

from ragtune import InputError
from ragtune.runtime.target import Target
from tuner.backends.gpu.nest import NestSchedule, groups_of
from tuner.backends.gpu.opencl.features import TeamCounter
from tuner.backends.gpu.opencl.schedule import stage_schedules
from tuner.backends.gpu.opencl.source import generate
from tuner.backends.gpu.opencl.tiling import lower, plan_of

LARGE = Target(backend="opencl", arch="opencl", isa="opencl-gpu", block_threads=1024, shared_bytes=227 << 10)
SMALL = Target(backend="opencl", arch="opencl", isa="opencl").baseline()
WIDE = operator("attention", heads=2, head_dim=256)
ALL = every_operator(dtype="bfloat16") | ATTENTIONS | OTHERS | {"wide": WIDE}


@pytest.mark.parametrize(
    ("target", "knobs", "reason"),
    [
        (SMALL, {"threads": 128}, "needs 128 threads, and the device allows 64"),
        (SMALL, {"head_block": 256}, "bytes of shared memory, of 32,768"),
        (LARGE, {"threads": 32, "block_rows": 128, "head_block": 16}, "registers, of 255"),
        (LARGE, {"threads": 256, "threads_across": 4, "block_rows": 16}, "cannot share a tile"),
    ],
)
def test_a_schedule_past_the_device_is_dropped_before_it_is_built(target, knobs, reason):
    with pytest.raises(InputError, match=reason):
        BACKEND.space(WIDE, target, 1).parse(knobs)


def test_a_device_that_fits_no_schedule_says_so():
    with pytest.raises(InputError, match=r"no schedule of this operator fits .* shared memory"):
        BACKEND.space(WIDE, LARGE.model_copy(update={"shared_bytes": 1024}), 1)


@pytest.mark.parametrize("target", [LARGE, SMALL], ids=["large", "small"])
def test_every_operator_has_a_default_features_and_a_description(target):
    names = set()
    for op in ALL.values():
        space = BACKEND.space(op, target, 1)
        assert space.default in space
        lengths = dict.fromkeys(op.offsets_arguments, np.resize([40, 0, 300], op.segments or 3))
        for schedule in (space.default, space.sample(random.Random(0))):
            features = BACKEND.features(op, schedule, target, 1, [lengths])
            assert all(map(math.isfinite, features.values()))
            assert features["issued_share"] >= 0.99
            assert "kernel1:" in BACKEND.describe(op, schedule, target)
            names.add(tuple(features))
    assert len(names) == 1


def test_work_counts_blocks_padding_and_what_a_mask_skips():
    def work(lengths, **fields):
        op = operator("attention", heads=2, head_dim=64, **fields)
        plan = plan_of(op, BACKEND.space(op, LARGE, 1).parse({"block_rows": 64, "block_columns": 32}), LARGE)
        return TeamCounter(plan, plan.kernels[0], {"offsets": np.array(lengths)}).work()

    short = work([65, 0, 32])
    assert (short.blocks, short.useful) == (2 * 3, 2 * 128 * (65**2 + 32**2))
    assert short.computed == 2 * 128 * (128 * 96 + 64 * 32)
    assert work([1024], causal=True).computed / work([1024]).computed == pytest.approx(17 / 32)


def test_each_stage_is_tiled_by_its_own_schedule():
    symbols, groups = groups_of(OTHERS["gated feed-forward"], NestSchedule())
    schedules = dict(stage_schedules(groups, {"block_rows": 64}))
    schedules["out"] = dataclasses.replace(schedules["out"], block_rows=16)
    plan = lower(symbols, groups, schedules, LARGE, longest_first=True)
    assert [kernel.chunks["i"] for kernel in plan.kernels] == [64, 64, 16]


@pytest.mark.parametrize("name", ["linear", "attention", "layer_norm"])
def test_neighbouring_schedules_share_a_key_only_if_they_share_their_code(name):
    op, codes = every_operator()[name], {}
    space = BACKEND.space(op, SMALL, 1)
    for schedule in (space.default, *space.neighbours(space.default)):
        code = generate(plan_of(op, schedule, SMALL))
        assert codes.setdefault(space.code_key(schedule), code) == code
    assert len(codes) > 1


def test_a_knob_that_changes_no_code_leaves_the_key_alone():
    space = BACKEND.space(operator("layer_norm", features=7), SMALL, 1)
    narrow, wide = (space.code_key(space.parse({"vector_bytes": size})) for size in (4, 16))
    assert narrow == wide
