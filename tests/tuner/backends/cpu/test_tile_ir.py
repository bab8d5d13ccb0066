"""A schedule for each stage is lowered to the tile IR, from which the code, its key and its description come."""

import random

import cpus
import pytest
from expressions import OTHERS

from benchmarks.cases import example
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.backends.cpu.build import build_bundle
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.schedule import DriverSchedule, NestSchedule, nest_of, stage_schedules
from tuner.backends.cpu.tiling import lower
from tuner.lowering.tiles import describe
from tuner.space import Schedule

BACKEND = get_backend("cpu")
TARGET = Target(arch="x86_64", isa="avx512", extensions=("avx512_bf16", "avx512_vnni"))
SLOW = [
    {"kind": "segment_softmax", "features": 20},
    {"kind": "linear", "in_features": 200, "out_features": 40, "precision": "int8", "activation": "relu"},
    {"kind": "attention", "heads": 2, "head_dim": 24},
    example("late_interaction")["operator"],
    example("neighbour_sum")["operator"],
]


@pytest.mark.parametrize(
    "fields", [{"kind": "layer_norm", "features": 40}, *(pytest.param(each, marks=pytest.mark.full) for each in SLOW)]
)
def test_schedules_with_one_key_compile_to_one_binary(fields):
    """The search skips a schedule whose key it has seen."""
    operator = cpus.operator(**fields)
    space, rng, twins = BACKEND.space(operator, TARGET, 1), random.Random(0), {}
    for schedule in (space.sample(rng) for _ in range(30)):
        for other in space.neighbours(schedule):
            if space.code_key(other) == space.code_key(schedule):
                twins[next(name for name in other if other[name] != schedule[name])] = schedule, other
    assert twins
    for knob, pair in twins.items():
        bundles = [read_bundle(BACKEND.build(operator, schedule, TARGET, 1)) for schedule in pair]
        assert len({bundle.manifest.libraries[0].digest for bundle in bundles}) == 1, (knob, pair)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))])
@pytest.mark.parametrize(
    "operator",
    [OTHERS["gated feed-forward"], cpus.operator(**example("projected_attention")["operator"])],
    ids=["feed-forward", "projected attention"],
)
def test_each_stage_can_have_a_schedule_of_its_own(operator, seed):
    space, rng = BACKEND.space(operator, cpus.HOST, 2), random.Random(seed)
    nest = nest_of(operator, NestSchedule(fuse_stages=("rows", "segment")[seed % 2]))
    names = [stage.target.name for stage in nest.stages]
    stages = {name: stage_schedules(nest, space.sample(rng))[name] for name in names}
    plan = Plan((lower(nest, stages, cpus.HOST),), DriverSchedule(), cpus.HOST)
    for each in stages.values():
        assert not hasattr(each, "row_block") or f" by {each.row_block}:" in describe(plan.launches)
    assert len({each.tile_rows for each in stages.values() if hasattr(each, "tile_rows")}) > 1
    cpus.check(operator, build_bundle(operator, Schedule({}), plan, 2, 0), [[0, 1, 17], [210, 5]])


def test_a_description_says_what_the_code_does_and_not_what_the_knobs_ask():
    """The rows of a float16 input cannot be read in place, and 40 steps need no loop over blocks of the depth."""
    descriptions = {}
    for dtype in ("float32", "float16"):
        operator = cpus.operator("linear", in_features=40, out_features=64, dtype=dtype)
        schedule = BACKEND.space(operator, TARGET, 1).parse({"pack_rows": False})
        descriptions[dtype] = BACKEND.describe(operator, schedule, TARGET)
    assert "read x[" in descriptions["float32"] and "pack x[" in descriptions["float16"]
    assert "for k" not in descriptions["float32"]
