import numpy as np
import pytest
from cpus import operator
from expressions import ATTENTIONS, OTHERS, expression

from tuner.lowering.algebra import evaluate
from tuner.lowering.band import FIRST_ROW, LAST_ROW, START, STOP, band_of
from tuner.lowering.fusion import fuse
from tuner.lowering.nest import build_nest
from tuner.lowering.stages import Contraction, Loops, SoftmaxContraction
from tuner.ops import program_of
from tuner.ops.ir import Index


def nest_of(op, fusion="rows", side_by_side=True):
    return build_nest(*fuse(program_of(op)), fusion, tokens=True, side_by_side=side_by_side)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_users_attention_is_one_online_softmax(name):
    assert [type(stage) for stage in nest_of(ATTENTIONS[name]).stages] == [SoftmaxContraction]


def test_any_contraction_gets_the_tile():
    assert [type(stage) for stage in nest_of(OTHERS["late interaction"]).stages] == [Contraction, Loops, Loops]
    assert [type(stage) for stage in nest_of(OTHERS["gated feed-forward"]).stages] == [Contraction] * 3
    assert [type(stage) for stage in nest_of(OTHERS["gram"]).stages] == [Contraction]


@pytest.mark.parametrize("fusion", ["none", "rows", "segment"])
def test_square_intermediates_live_a_few_rows_at_a_time_under_any_schedule(fusion):
    (group,) = nest_of(OTHERS["softmax by hand"], fusion).groups
    assert "i" in group.splits


def test_only_operators_that_ignore_segments_run_over_all_tokens():
    def over_tokens(op):
        return all(group.over_tokens for group in nest_of(op).groups)

    assert over_tokens(operator("layer_norm", features=8))
    assert over_tokens(OTHERS["gated feed-forward"])
    assert not any(over_tokens(OTHERS[name]) for name in ("convolution", "rotary", "local gather", "running mean"))
    assert not over_tokens(operator("grouped_matmul", groups=2, in_features=8, out_features=8))


def test_independent_stages_share_a_launch():
    assert [len(launch) for launch in nest_of(operator("layer_norm", features=8), "none").launches] == [1, 1, 1]
    op = expression(
        {"i": "o", "d": 8}, {"x": "id"}, "s[d] = sum(i, x[i,d])", "t[i] = max(d, x[i,d])", "y[i,d] = s[d] + t[i]"
    )
    assert [len(launch) for launch in nest_of(op, "none").launches] == [2, 1]
    assert [len(launch) for launch in nest_of(op, "none", side_by_side=False).launches] == [1, 1, 1]


@pytest.mark.parametrize(
    "condition",
    ["j <= i", "2 * j > i - 9 and j < 3 * i", "abs(i - j) < 5", "j == i", "i // 16 == j // 16", "j <= i or j < 4"],
)
def test_a_band_keeps_every_term_and_skips_empty_blocks(condition):
    program = program_of(expression({"i": "o", "j": "o"}, {}, f"y[i] = sum(j, 1, {condition})"))
    test = program.statements[0].value.condition
    holds = evaluate(test, {Index("i"): np.arange(64)[:, None], Index("j"): np.arange(64)})
    band = band_of(test, "j", "i")
    for first, start in np.ndindex(8, 8):
        box = {FIRST_ROW: 8 * first, LAST_ROW: 8 * first + 7, START: 8 * start, STOP: 8 * start + 8}
        low, core_low, core_high, high = (evaluate(each, box) for each in vars(band).values())
        steps, block = np.arange(box[START], box[STOP]), holds[8 * first :, 8 * start :][:8, :8]
        kept = (low <= steps) & (steps < high)
        assert not block[:, ~kept].any()
        assert block[:, (core_low <= steps) & (steps < core_high)].all()
        assert kept.any() == block.any()
