import math
import random

import pytest

from service.dashboard.importance import importance


def trials(count, cost, seed=0):
    rng = random.Random(seed)
    choices = {
        "tile": (2, 4, 8),
        "order": ("rows", "columns"),
        "pack": (False, True),
        "unroll": (1, 2, 4, 8),
        "one": (1,),
    }
    schedules = [{name: rng.choice(values) for name, values in choices.items()} for _ in range(count)]
    return [(schedule, cost(schedule) * math.exp(rng.gauss(0, 0.02))) for schedule in schedules]


@pytest.mark.parametrize("count", [40, 1000])
def test_knobs_rank_by_their_effect(count):
    first, second, *rest = importance(
        trials(count, lambda s: (0.5 if s["tile"] == 4 else 1) * (1.2 if s["pack"] else 1))
    )
    assert (first["name"], second["name"]) == ("tile", "pack")
    assert first["share"] > 0.8 and sum(knob["share"] for knob in rest) < 0.01
    assert max(first["values"], key=lambda one: one["speedup"])["value"] == 4


def test_a_knob_that_only_some_schedules_have_counts():
    found = trials(60, lambda schedule: 1)
    found[::2] = [(schedule | {"short_below": 16}, relative / 2) for schedule, relative in found[::2]]
    knob = importance(found)[0]
    assert (knob["name"], [one["value"] for one in knob["values"]]) == ("short_below", [16, "none"])


def test_knobs_that_always_change_together_do_not_hide_each_other():
    found = [(one | {"twin": one["tile"]}, relative) for one, relative in trials(200, lambda one: one["tile"])]
    assert importance(found)[0]["name"] in ("tile", "twin")


def test_few_or_equal_times_say_nothing():
    assert importance(trials(5, lambda schedule: schedule["tile"])) == []
    assert importance([(schedule, 0.7) for schedule, _ in trials(30, lambda schedule: 1)]) == []
