"""The check's hard values catch a kernel that is right on noise alone, and never one that is as right as float32."""

import random

import numpy as np
import pytest
from cpus import HOST, TARGETS, bundle, operator
from expressions import OTHERS, RandomExpression, expression

from measure.case import HardCase
from measure.cases import Cases
from measure.check import WrongResult
from measure.guards import Guarded
from ragtune import Workload, load
from tuner.ops import program_of

ROWS = {"i": "offsets", "j": "offsets", "d": 24}


def over_rows(*compute, **fields):
    return expression(ROWS, {"x": "id"}, *compute, **fields)


def cases_of(op):
    shapes = {"lengths": [dict.fromkeys(op.offsets_arguments, 5)]}
    return Cases(Workload.parse({"operator": op.canonical(), "shapes": shapes}), 1 << 33)


def failures(op, compute):
    """The labels of the hard cases that it fails."""
    failed = []
    for case in (case for case in cases_of(op).edges([]) if isinstance(case, HardCase)):
        with np.errstate(all="ignore"):
            case.outs[0].array[...] = compute(**case.arrays)
        try:
            case.verify([1.0])
        except WrongResult:
            failed.append(case.label.partition(" with ")[2])
    return failed


def one_pass_norm(x, weight, bias, offsets):
    centred = x - np.add.accumulate(x, 1)[:, -1:] / np.float32(x.shape[1])
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * weight + bias


def softmax_above(floor):
    def compute(x, offsets):
        weights = np.exp(x - np.maximum(x.max(1, keepdims=True), floor))
        return np.nan_to_num(weights / weights.sum(1, keepdims=True))

    return compute


def tanh_past_one(x, offsets):
    bent = np.tanh(x) * np.float32(1 + 2**-23)
    return np.log(1 - bent * bent + np.float32(1e-7))


@pytest.mark.parametrize(
    ("op", "compute", "kind"),
    [
        (operator("layer_norm", features=768), one_pass_norm, "equal values in x"),
        (over_rows("out[i,d] = softmax(d, x[i,d])"), softmax_above(-3.4e38), "masks of the lowest number in x"),
        (
            over_rows("out[i,d] = softmax(d, x[i,d])"),
            lambda x, offsets: np.exp(x) / np.exp(x).sum(1)[:, None],
            "outliers in x",
        ),
        (
            over_rows("out[i,d] = log(1 - tanh(x[i,d]) * tanh(x[i,d]) + 1e-7)"),
            tanh_past_one,
            "values from -12 to 12 in x",
        ),
        (over_rows("out[i] = max(d, x[i,d])"), lambda x, offsets: x.max(1).clip(-1e30, 1e30), "extremes in x"),
        (
            over_rows("out[i] = mean(d, (x[i,d] - mean(d, x[i,d])) * (x[i,d] - mean(d, x[i,d])))"),
            lambda x, offsets: (x * x).mean(1) - x.mean(1) ** 2,
            "a large mean in x",
        ),
    ],
)
def test_a_shortcut_that_noise_would_hide_is_caught(op, compute, kind):
    assert kind in failures(op, compute)


@pytest.mark.parametrize(
    "compute",
    [
        "out[i,d] = log(1 - tanh(x[i,d]) * tanh(x[i,d]) + 1e-7)",
        "c[i,d] = x[i,d] - sum(d, x[i,d]) / 24; out[i,d] = c[i,d] / sqrt(mean(d, c[i,d] * c[i,d]) + 1e-5)",
        "out[b] = sqrt(mean(i, x[i,0] * x[i,0]) - mean(i, x[i,0]) * mean(i, x[i,0]))",
        "n[i] = sum(d, x[i,d] * x[i,d]); out[i,j] = sqrt(maximum(n[i] + n[j] - 2 * sum(d, x[i,d] * x[j,d]), 0))",
        "out[i,d] = x[i,d] > mean(d, x[i,d])",
        "out[i,d] = log(softmax(d, x[i,d] * 0.3))",
        "out[b,d] = log(sum(i, exp(x[i,d])))",
    ],
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.full)])
def test_an_ill_conditioned_expression_is_not_blamed_on_its_kernel(compute, dtype):
    op = over_rows(*compute.split("; "), dtype=dtype)
    assert failures(op, load(bundle(op))) == []


@pytest.mark.parametrize("jump", ["argmax(i, s[i])", "argmin(i, -s[i])", "sum(i, s[i] < -1e36)"])
def test_a_sum_that_may_overflow_is_not_judged_through_a_rank_or_a_comparison(jump):
    program = program_of(expression({"i": "offsets", "d": 4}, {"x": "id"}, "s[i] = sum(d, x[i,d])", f"out[b] = {jump}"))

    def verify(unit):
        """The reference has 0. In units of 1e38, a kernel that adds from the left gets -inf for the last two rows."""
        x = np.array([[1, 1, 0, 0], [-2, -2, 2, 3], [-2, -2, 2, 3]], np.float32) * np.float32(unit)
        inputs = {"x": Guarded.holding(x), "offsets": Guarded.holding(np.array([0, 3]))}
        case = HardCase(program, {"offsets": np.array([3])}, inputs, 1e9)
        case.outs[0].array[...] = 2
        case.verify([1.0])

    verify(1e38)
    with pytest.raises(WrongResult):
        verify(1e30)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.full) for n in range(4, 80))])
def test_random_expressions_pass_under_random_schedules(seed):
    op = RandomExpression(seed).operator
    assert failures(op, load(bundle(op, random.Random(seed).choice([HOST, *TARGETS]), seed))) == []


def test_only_the_batches_that_are_timed_hold_the_whole_of_a_large_table():
    fields = OTHERS["neighbour sum"].canonical()
    cases = cases_of(operator(**fields | {"dims": fields["dims"] | {"n": {"typical": 200_000}}}))
    assert max(len(case.arrays["x"]) for case in cases.edges([7, 8])) < 1000
    assert {len(case.arrays["x"]) for _, case in cases.planned(False)} == {200_000}
