"""Seeded graphs of every operator, compiled and compared with NumPy."""

import math
import random

import numpy as np
import pytest
from graphs import assert_runs_right, offsets_of

from ragtune import InputError
from tuner.graph import blocks
from tuner.graph.builder import Builder
from tuner.graph.ir import SEGMENTS, TOKENS, TensorType

SIZES = (1, 2, 3, 6, 17, 24)


def random_node(b, pool, rng, numbers):
    x, y = rng.choice(pool[-3:]), rng.choice(pool)
    sizes = b.types[x].sizes
    axis = rng.randrange(len(sizes))
    start = rng.randrange(sizes[axis])
    heads = rng.choice([count for count in (1, 2, 3) if sizes[-1] % count == 0])

    def constant(*shape):
        return b.constant(numbers.standard_normal(shape) / math.sqrt(shape[-1] if shape else 1))

    def positive():
        return b.add("add", b.add("abs", x), b.constant(0.5))

    def attention():
        bias = [constant(heads, 41)] if rng.random() < 0.5 else []
        keys, values = b.add("tanh", x), b.add("linear", x, constant(5 * heads, sizes[-1]))
        mask = {"causal": rng.random() < 0.5, "window": rng.choice([None, (2, 5), (None, 1)])}
        return b.add("attention", x, keys, values, *bias, heads=heads, scale=0.3, **mask)

    def rotary():
        angles = blocks.rotary_angles(b, numbers.random(rng.choice([1, sizes[-1] // heads // 2 or 1])))
        return blocks.rotary(b, x, angles, heads, rng.random() < 0.5)

    choices = [
        lambda: b.add(rng.choice(["negative", "tanh", "erf", "sigmoid", "relu", "gelu", "gelu_tanh", "silu"]), x),
        lambda: b.add(rng.choice(["log", "sqrt"]), positive()),
        lambda: b.add("exp", b.add("tanh", x)),
        lambda: b.add("power", positive(), exponent=rng.choice([2, 3, -1, 0.5, -0.5])),
        lambda: b.add(rng.choice(["add", "subtract", "multiply", "maximum", "minimum"]), x, y),
        lambda: b.add(rng.choice(["add", "multiply"]), constant(*sizes[rng.randrange(len(sizes) + 1) :]), x),
        lambda: b.add("divide", y, positive()),
        lambda: b.add("multiply", x, b.add("lengths")),
        lambda: b.add("linear", x, constant(rng.choice(SIZES), sizes[-1])),
        lambda: b.add("matmul", x, constant(sizes[-1], rng.choice(SIZES))),
        lambda: b.add("layer_norm", x, constant(sizes[-1]), constant(sizes[-1]), eps=0.1),
        lambda: b.add("reduce", x, how=rng.choice(["sum", "mean", "max", "min"])),
        lambda: b.add("softmax", x),
        lambda: b.add("pool", x, how=rng.choice(["sum", "mean", "max", "first", "last"])),
        lambda: b.add("reshape", x, sizes=(rng.choice([1, 2, 3]), math.prod(sizes) // rng.choice([1, 2, 3]))),
        lambda: b.add("reshape", x, sizes=(math.prod(sizes),)),
        lambda: b.add("slice", x, axis=axis + 1, start=start, stop=rng.randint(start + 1, sizes[axis])),
        lambda: b.add("transpose", x, order=(0, 2, 1)),
        lambda: b.add("concatenate", b.add("tuple", x, y, *[x] * rng.randrange(2)), axis=axis + 1),
        lambda: b.add("rms_norm", x, constant(sizes[-1] // heads), eps=0.1, heads=heads),
        attention,
        rotary,
    ]
    return rng.choice(choices)()


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 60))])
def test_a_random_graph_matches_numpy(seed):
    rng, numbers, b = random.Random(seed), np.random.default_rng(seed), Builder()
    offsets = offsets_of([rng.choice([0, 1, 2, 7, 21]) for _ in range(4)] + [5])
    width, counts = rng.choice(SIZES[2:]), {TOKENS: offsets[-1], SEGMENTS: 5}
    kinds = {"g": (SEGMENTS, width), "h": (TOKENS, 2, width), "x": (TOKENS, width)}
    pool = [b.input(name, TensorType(shape)) for name, shape in kinds.items()]
    while len(pool) < 14:
        try:
            pool.append(random_node(b, pool, rng, numbers))
        except InputError:
            continue
    graph = b.finish({f"out{at}": name for at, name in enumerate([*pool[-2:], rng.choice(pool)])})
    inputs = {name: numbers.standard_normal((counts[rows], *rest), np.float32) for name, (rows, *rest) in kinds.items()}
    assert_runs_right(graph, inputs, offsets)
