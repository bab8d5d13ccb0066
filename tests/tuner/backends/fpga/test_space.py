import math
import random

import numpy as np
import pytest
from fpgas import CHAIN, SMALL, grouped, linear

from ragtune.errors import InputError
from ragtune.operators import Attention, Expression
from tuner.backends import get_backend
from tuner.backends.fpga.chains import Link, chain_of, chain_operator
from tuner.backends.fpga.parts import PARTS
from tuner.backends.fpga.space import hardware_knobs
from tuner.ops.builtin import ACTIVATIONS

BACKEND = get_backend("fpga")


def expression(*compute, outputs=None, **inputs):
    dims, inputs = {"t": "rows", "d": 8, "f": 24}, {"a": ("t", "d"), "w": ("f", "d")} | inputs
    return Expression(kind="expression", precision="int8", dims=dims, inputs=inputs, compute=compute, outputs=outputs)


def test_a_chain_is_read_back_with_every_activation():
    names = list(ACTIVATIONS)
    chain = chain_of(chain_operator(range(3, 9), [True, False, True, False, True], names))
    assert chain.links == tuple(
        Link(f"weight{n}", None if n % 2 else f"bias{n}", n + 3, n + 4, names[n]) for n in range(5)
    )


def test_a_users_own_spelling_is_recognised():
    hidden = "h[t,f] = maximum(0, c[f] + sum(d, w[f,d] * a[t,d]))"
    chain = chain_of(expression(hidden, "out[t,d] = sum(f, h[t,f] * v[d,f])", c=("f",), v=("d", "f")))
    assert (chain.input, chain.links) == ("a", (Link("w", "c", 8, 24, "relu"), Link("v", None, 24, 8, "none")))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (Attention(kind="attention", heads=1, head_dim=8), "not attention"),
        (linear(8, 8, precision=None), '"precision": "int8"'),
        (linear(8, 8, dtype="bfloat16"), "takes float32"),
        (linear(70_000, 8), "at most 65,536 inputs"),
        (expression("out[t,f] = exp(sum(d, a[t,d] * w[f,d]))"), "with exp"),
        (expression("out[t,f] = maximum(sum(d, a[t,d] * w[f,d]), 1)"), "with maximum"),
        (expression("out[t,f] = sum(d, a[t,d] * w[f,d], d < 3)"), "with sum"),
        (expression("out[t,f] = sum(d, a[t - 1,d] * w[f,d])"), "chains of linear layers"),
        (expression("out[t,f] = sum(d, a[t,d] * w[d,f])", w=("d", "f")), r"fixed shape \[f,d\]"),
        (expression("y[t,f] = sum(d, a[t,d] * w[f,d])", "out[t,f] = y[t,f] / (1 + exp(-c[f]))", c=("f",)), "chains of"),
        (chain_operator([384, 1536, 384], [True] * 2, ["gelu", "none"]), "block RAMs of 60 .* take a larger part"),
    ],
)
def test_anything_else_is_refused(operator, message):
    with pytest.raises(InputError, match=message):
        BACKEND.space(operator, SMALL, 1)


PRODUCT = "sum(d, a[t,d] * w[f,d])"
LAYER = f"out[t,f] = {PRODUCT}"
COLUMN = {"dims": ("t",), "index_into": "f"}


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        (linear(128, 8, weights="int8"), "weight is int8"),
        (grouped(128, 8, groups=2, weights="int4"), "weight is int4"),
        (expression(LAYER, a={"dims": ("t", "d"), "dtype": "float16"}), "a is float16"),
        (expression(LAYER, outputs=[{"name": "out", "dtype": "bfloat16"}]), "out is bfloat16"),
        (expression(LAYER, outputs=["out"]), "a tuple of outputs"),
        (expression(LAYER, "more[t,f] = out[t,f]", outputs=["out", "more"]), r"outputs \(out, more\)"),
        (expression(f"out[t,f] = silu({PRODUCT})"), "the function silu"),
        (expression(f"out[t] = argmin(f, {PRODUCT})"), "argmin"),
        (expression(f"out[t,d] = topk(f, {PRODUCT}, d)"), "topk"),
        (expression(f"out[t] = logsumexp(f, {PRODUCT})"), "logsumexp"),
        (expression("out[c[t],d] += a[t,d]", c=COLUMN), "scatter-add"),
        (expression("out[c[t],d] = a[t,d]", c=COLUMN), "a write in place"),
        (expression("out[t,d] = w[c[t],d]", c=COLUMN | {"skip": -1}), "skipped indices"),
    ],
)
def test_types_ranks_scatters_and_later_functions_are_refused_by_name(operator, words):
    with pytest.raises(InputError, match=f"an FPGA does not take .*{words}"):
        BACKEND.space(operator, SMALL, 1)
    with pytest.raises(InputError, match=f"an FPGA does not take .*{words}"):
        BACKEND.build(operator, BACKEND.space(linear(8, 8), SMALL, 1).default, SMALL, 1)


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_sampled_schedules_have_features_and_a_description(part):
    names, batches = set(), [{"offsets": np.array(lengths)} for lengths in ([0, 0, 0], [300, 0, 7])]
    large = (linear(384, 1536), linear(12_000, 3), CHAIN) if part.room.dsps else ()
    for operator in (*large, linear(64, 9), grouped(64, 64, groups=3)):
        space = BACKEND.space(operator, part.target, 1)
        assert space.default in space
        for schedule in [space.sample(random.Random(seed)) for seed in range(5)]:
            features = BACKEND.features(operator, schedule, part.target, 1, batches)
            assert all(map(math.isfinite, features.values())) and features["dsp_share"] <= 1
            assert "requantise" in BACKEND.describe(operator, schedule, part.target)
            names.add(tuple(features))
    assert len(names) == 1


def test_the_hardware_knobs_alone_decide_the_arrays_hardware():
    first = BACKEND.space(linear(384, 1536), SMALL, 1)
    held = hardware_knobs(first.parse({"depth": 16, "columns": 2, "tile_rows": 256}))
    assert set(held) == {"depth", "columns", "lanes", "input_lines", "weight_lines"}
    spaces = [BACKEND.space(each, SMALL, 1).fix(held) for each in (linear(1536, 384), grouped(9, 9, groups=2))]
    assert len({space.code_key(space.sample(random.Random(n))).hardware for space in spaces for n in range(9)}) == 1


def test_a_design_beyond_the_part_is_no_schedule():
    with pytest.raises(InputError, match="134 DSPs of 80 on the xc7z010"):
        BACKEND.space(linear(8, 8), SMALL, 1).parse({"depth": 16, "columns": 8})
    with pytest.raises(InputError, match="gelu takes two wide multipliers"):
        BACKEND.space(linear(8, 8, activation="gelu"), PARTS["ice40hx8k"].target, 1)
