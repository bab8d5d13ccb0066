"""What each rewrite promises: its cost, its accuracy, and that the search and the check can see it."""

import numpy as np
import pytest
from cpus import BACKEND, HOST, bundle, check, check_as_a_board_does, inputs, operator, schedule_for
from expressions import expression

from benchmarks import cases
from measure.check import WrongResult
from ragtune import Workload, load
from tuner.backends.cpu import schedule as cpu_schedule
from tuner.costmodel.encoding import expected_speeds
from tuner.ops import program_of
from tuner.ops.reference import reference
from tuner.rewrites import expand
from tuner.search import features_of

DISTANCES = expression(
    {"i": "offsets", "j": "other_offsets", "d": 96},
    {"x": "id", "y": "jd"},
    "out[i] = min(j, sum(d, (x[i,d] - y[j,d]) * (x[i,d] - y[j,d])))",
)


def example(name):
    return Workload.parse(cases.example(name))


def rules_of(op, schedule):
    return {line.split()[0] for line in BACKEND.rewrites(op, schedule, HOST)}


@pytest.mark.parametrize("name", ["running_sum", "linear_attention", "causal_linear_attention"])
def test_work_grows_in_proportion_to_the_length(name):
    op = example(name).operator

    def growth(schedule):
        short, long = (BACKEND.work(op, schedule, HOST, [{"offsets": np.array([n])}]) for n in (1024, 4096))
        return sum(each.useful for each in long) / sum(each.useful for each in short)

    assert growth(schedule_for(op)) < 4.1
    assert growth(schedule_for(op, **{"scan" if name == "running_sum" else "reorder": False})) > 15


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("running_sum", "scan"),
        ("linear_attention", "reorder"),
        ("nearest_neighbour", "expand"),
        ("grouped_decoding", "share_rows"),
    ],
)
def test_the_default_takes_a_rule_and_the_cost_model_knows_why_before_any_timing(name, rule):
    workload = example(name)
    space = BACKEND.space(workload.operator, HOST, 1)
    without = space.default.changed({rule: False})
    assert rule in rules_of(workload.operator, space.default) - rules_of(workload.operator, without)
    assert expected_speeds(space, features_of(workload, HOST, 1), None, [without])[0] < 0.85


@pytest.mark.parametrize(("centre", "clusters", "gap"), [(1e4, 0, 1), (0, 1e3, 1), (0, 1, 1e-4), (0, 1, 0)])
def test_every_expanded_distance_is_accurate_far_from_the_origin_and_between_twins(centre, clusters, gap):
    rng, arrays = np.random.default_rng(0), inputs(DISTANCES, {"offsets": [70], "other_offsets": [70]})
    middles = centre + clusters * rng.standard_normal((70, 96))
    arrays |= {name: (middles + gap * rng.standard_normal((70, 96))).astype(np.float32) for name in "xy"}
    assert "expand" in rules_of(DISTANCES, schedule_for(DISTANCES))
    np.testing.assert_allclose(load(bundle(DISTANCES))(**arrays), reference(program_of(DISTANCES), arrays), rtol=1e-4)


def test_the_check_refuses_an_expansion_that_lets_its_parts_cancel(monkeypatch):
    op = DISTANCES
    check_as_a_board_does(op, bundle(op), schedule_for(op))
    monkeypatch.setattr(expand, "_MOST_CANCELLATION", 1e30)
    caches = cpu_schedule.nest_of, cpu_schedule._stages_of
    for cache in caches:
        cache.cache_clear()
    careless = BACKEND.build(op, schedule_for(op), HOST, 1)
    for cache in caches:
        cache.cache_clear()
    with pytest.raises(WrongResult, match="clusters"):
        check_as_a_board_does(op, careless, schedule_for(op))


def test_a_portfolio_switches_algorithm_by_length():
    op = example("running_sum").operator
    schedule = BACKEND.space(op, HOST, 1).parse({"short_below": 16, "short.scan": False})
    assert [line.partition(":")[0] for line in BACKEND.rewrites(op, schedule, HOST)] == [
        "scan in out, where length in offsets >= 16"
    ]
    check(op, BACKEND.build(op, schedule, HOST, 1), [[0, 15, 16, 17, 3, 200]])


def test_a_split_gives_the_same_bits_on_any_number_of_threads():
    op = operator("segment_softmax", features=20)
    check(op, bundle(op, split_block=64, split_from=256), [[30_000], [255, 256, 1, 5000]], threads=(1, 2, 3, 7))


def test_a_search_tells_algorithms_apart_only_where_the_lengths_reach_them():
    op = operator("segment_reduce", features=64)
    space = BACKEND.space(op, HOST, 1)
    other = space.default.changed({"split_block": 64})
    short, long = (space.for_lengths({"offsets": np.array([5, n])}) for n in (100, 10**6))
    assert short.simplest(other) == space.default
    assert long.simplest(other) == other
