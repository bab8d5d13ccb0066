"""Random expressions of each rule's kind, under random algorithms, structures and tiles, against the reference."""

import random

import pytest
import rewritten
from cpus import BACKEND, HOST, TARGETS, check, check_as_a_board_does

from tuner.rewrites import RULES

LENGTHS = [0, 1, 2, 3, 5, 15, 16, 17, 33, 64, 65, 130, 300]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 10))]


def schedule_with(rule, op, target, rng):
    """Half are near the default. The rule is on, and starts at lengths that a test can afford."""
    space = BACKEND.space(op, target, 2)
    held = {rule: {"split_block": 64, "unroll_sums": 8}.get(rule, True), "split_from": rng.choice([0, 256])}
    held |= {"split_block": rng.choice([64, 128])}
    space = space.fix({name: value for name, value in held.items() if name in space.default})
    return space.sample(rng) if rng.random() < 0.5 else space.default


def test_every_rule_has_expressions_to_try():
    assert set(rewritten.MAKERS) == {rule.name for rule in RULES}


@pytest.mark.parametrize("rule", rewritten.MAKERS)
def test_most_of_a_rules_expressions_are_rewritten_by_default(rule):
    ops = [rewritten.drawn(rule, seed) for seed in range(6)]
    said = [BACKEND.rewrites(op, BACKEND.space(op, HOST, 1).default, HOST) for op in ops]
    assert sum(any(line.startswith(f"{rule} in ") for line in lines) for lines in said) >= 4


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rule", rewritten.MAKERS)
def test_a_rewritten_kernel_is_right_on_noise_and_on_hard_values(rule, seed):
    rng, op = random.Random(f"{seed}{rule}"), rewritten.drawn(rule, seed)
    target = rng.choice([HOST, *TARGETS])
    schedule = schedule_with(rule, op, target, rng)
    built = BACKEND.build(op, schedule, target, 2)
    mixed = {name: rng.sample(LENGTHS, len(LENGTHS)) for name in op.offsets_arguments}
    one_row = {name: [300, 70] if number else [1, 2] for number, name in enumerate(op.offsets_arguments)}
    check(op, built, [mixed, one_row, dict.fromkeys(op.offsets_arguments, ())])
    check_as_a_board_does(op, built, schedule, target)
