import random

import pytest

from ragtune import InputError
from tuner.space import Knob, Schedule, Space

SPACE = Space(
    (
        Knob("rows", (8, 2, 4, 16), 4, "Rows in a tile."),
        Knob("vectors", (1, 2, 4), 4, "Vectors in a tile."),
        Knob("order", ("rows", "columns", "blocks"), "rows", "The outer loop."),
        Knob("pack", (False, True), True, "Pack the weights."),
    ),
    lambda s: "the tile needs too many registers" if s["rows"] * s["vectors"] > 16 else None,
)


def test_neighbours_are_one_legal_step_away():
    changes = [set(each.items()) - set(SPACE.default.items()) for each in SPACE.neighbours(SPACE.default)]
    steps = [("rows", 2), ("vectors", 2), ("order", "columns"), ("order", "blocks"), ("pack", False)]
    assert changes == [{step} for step in steps]


def test_samples_cover_the_legal_schedules_and_no_others():
    rng = random.Random(0)
    assert {SPACE.sample(rng) for _ in range(2000)} == set(SPACE)
    assert len(set(SPACE)) == 9 * 6


def test_a_schedule_of_another_space_is_not_in_this_one():
    assert SPACE.default in SPACE
    assert SPACE.default.changed({"unroll": 2}) not in SPACE
    assert SPACE.default.changed({"rows": 3}) not in SPACE
    assert Schedule({"rows": 4}) not in SPACE


def test_values_are_read_from_json_or_from_a_command_line():
    wanted = SPACE.default.changed({"rows": 2, "pack": False})
    assert SPACE.parse({"rows": 2, "pack": False}) == SPACE.parse({"rows": " 2", "pack": "False"}) == wanted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"row": 2}, "no knob 'row': the knobs are rows, vectors, order, pack"),
        ({"rows": 3}, "rows cannot be 3: the choices are 8, 2, 4, 16"),
        ({"vectors": True}, "vectors cannot be True"),
        ({"pack": 1}, "the choices are false, true"),
        ({"rows": [2]}, "rows cannot be"),
        ({"rows": 16, "vectors": 4}, "too many registers"),
        ([1, 2], "an object of knobs"),
    ],
)
def test_bad_knobs_are_refused_by_name(given, message):
    for read in (SPACE.parse, SPACE.fix):
        with pytest.raises(InputError, match=message):
            read(given)


def test_fixing_a_knob_moves_the_default_to_the_nearest_legal_schedule():
    space = SPACE.fix({"rows": "8"})
    assert space.default == SPACE.default.changed({"rows": 8, "vectors": 2})
    assert {schedule["rows"] for schedule in space} == {8}
