import os
import random

import pytest
from cpus import BACKEND, HOST, TARGETS, bundle, check, check_as_a_board_does, schedule_for
from expressions import expression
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


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa)
@pytest.mark.parametrize(("dtype", "width"), [("uint8", 1), ("int32", 1), ("bfloat16", 17), ("float16", 17)])
def test_a_row_that_ends_in_one_narrow_element_is_written_no_further(target, dtype, width):
    inputs, outputs = {"u": {"dims": ["i", "d"], "dtype": "int64"}}, [{"name": "out", "dtype": dtype}]
    compute = "out[b,d] = abs(argmax(i, u[i,d] % 7, i <= d) - 3)"
    op = expression({"i": "offsets", "d": width}, inputs, compute, outputs=outputs)
    check(op, bundle(op, target), [[3, 0, 20]])
