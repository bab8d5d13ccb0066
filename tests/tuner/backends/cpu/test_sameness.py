"""The search skips a schedule whose key it has seen, so equal keys must mean equal code."""

import random

import cpus
import pytest

from benchmarks.cases import example
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.target import Target
from tuner.backends import get_backend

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
