import os
import random

import pytest
from cpus import BACKEND, HOST, TARGETS, check, check_as_a_board_does, schedule_for
from typed_expressions import TypedExpression, on_a_grid

RANDOM_CASES = int(os.environ.get("RANDOM_EXPRESSIONS", "10"))


@pytest.mark.parametrize(
    "seed", [*range(RANDOM_CASES), *(pytest.param(n, marks=pytest.mark.full) for n in range(RANDOM_CASES, 100))]
)
def test_random_typed_expressions_match_under_random_schedules(seed):
    rng, op = random.Random(seed), TypedExpression(seed).operator
    target = rng.choice([HOST, *TARGETS])
    schedule = schedule_for(op, target, seed if seed % 3 else None)
    built, lengths = BACKEND.build(op, schedule, target, 2), [rng.choice([0, 1, 2, 7, 16, 17, 70]) for _ in range(4)]
    mixed = {name: rng.sample(lengths, len(lengths)) for name in op.offsets_arguments}
    check(op, built, [mixed, *(dict.fromkeys(mixed, edge) for edge in ([], [0, 1, 0]))], change=on_a_grid)
    if seed % 5 == 0:
        check_as_a_board_does(op, built, schedule, target)
