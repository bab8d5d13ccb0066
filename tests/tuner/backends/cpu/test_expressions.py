import os
import random

import pytest
from cpus import HOST, TARGETS, bundle, check, operator
from expressions import ATTENTIONS, OTHERS, RandomExpression

RANDOM_CASES = int(os.environ.get("RANDOM_EXPRESSIONS", "24"))
BUILT_IN = {
    "sum": operator("segment_reduce", features=100, reduce="sum"),
    "mean": operator("segment_reduce", features=1, reduce="mean"),
    "max": operator("segment_reduce", features=6, reduce="max"),
    "softmax": operator("segment_softmax", features=80),
    "softmax of one": operator("segment_softmax", features=1),
    "layer_norm": operator("layer_norm", features=200),
    "vgemm": operator("vgemm"),
    "window": operator("attention", heads=2, head_dim=16, window=9),
    "causal window": operator("attention", heads=2, head_dim=16, window=70, causal=True),
    "cross": operator("attention", heads=2, kv_heads=1, head_dim=16, cross=True),
    "decoding": operator("attention", heads=2, head_dim=16, cross=True, causal=True, window=100),
    **{kind: operator(kind) for kind in ("trmm", "tradd", "trmul")},
}
NAMED = BUILT_IN | ATTENTIONS | OTHERS


def batches(op, rng, lengths):
    """With a fixed batch size of 1, each length is a batch."""
    if op.segments:
        return [[length] for length in lengths]
    shuffled = {name: rng.sample(lengths, len(lengths)) for name in op.offsets_arguments}
    return [dict.fromkeys(op.offsets_arguments, edge) for edge in ([], [0, 0], [0, 1, 0, 1])] + [shuffled]


@pytest.mark.parametrize("seed", [None, 1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", NAMED)
def test_named_operators_match_the_reference(name, seed):
    rng, op = random.Random(f"{name}{seed}"), NAMED[name]
    target = HOST if seed is None else rng.choice(TARGETS)
    lengths = [1, 1, 15, 16, 17, 65, 210, *([600] if op.segments else []), *([0] if name != "local gather" else [])]
    check(op, bundle(op, target, seed and rng.getrandbits(30)), batches(op, rng, lengths))


@pytest.mark.parametrize(
    "seed", [*range(RANDOM_CASES), *(pytest.param(n, marks=pytest.mark.full) for n in range(RANDOM_CASES, 200))]
)
def test_random_expressions_match_under_random_schedules(seed):
    rng, op = random.Random(seed), RandomExpression(seed).operator
    lengths = [rng.choice([0, 1, 2, 7, 16, 17, 33, 70]) for _ in range(4)]
    check(op, bundle(op, rng.choice([HOST, *TARGETS]), seed), batches(op, rng, lengths))
