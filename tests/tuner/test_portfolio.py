import pytest
from cpus import BACKEND, HOST, check, operator

from ragtune import InputError, Workload
from tuner.portfolio import is_portfolio, long_side
from tuner.search import features_of, get_strategy
from tuner.space import Schedule
from tuner.trial import Measurement, Trial, fastest, winner

ATTENTION = operator("attention", heads=2, head_dim=20, causal=True)
SPACE = BACKEND.space(ATTENTION, HOST, 1)
SINGLE = SPACE.default
PAIR = SPACE.parse({"short_below": 32, "short.tile_rows": 4, "short.tile_vectors": 1, "short.key_block": 48})


@pytest.mark.parametrize(
    ("op", "knobs"),
    [
        (ATTENTION, dict(PAIR)),
        (operator("linear", in_features=30, out_features=70), {"short_below": 32, "short.pack_rows": True}),
        (operator("segment_softmax", features=40), {"short_below": 32, "short.loop_vectors": 1}),
    ],
)
def test_a_portfolio_is_right_on_both_sides_of_its_length(op, knobs):
    schedule = BACKEND.space(op, HOST, 1).parse(knobs)
    assert {31, 32, 33} <= set(BACKEND.edge_lengths(op, schedule, HOST))
    assert "< 32:" in BACKEND.describe(op, schedule, HOST)
    built = BACKEND.build(op, schedule, HOST, 1)
    assert len(built) > len(BACKEND.build(op, Schedule(long_side(schedule)), HOST, 1)) + 200
    check(op, built, [[31], [32], [0, 33, 5, 200]])


def test_a_given_portfolio_can_be_held_still():
    assert PAIR in SPACE
    assert list(SPACE.fix(PAIR)) == [PAIR]
    assert PAIR not in SPACE.fix({"key_block": 96})


@pytest.mark.parametrize(
    ("knobs", "problem"),
    [({"short.tile_rows": 4}, "needs short_below"), ({"short_below": 32, "short.row_block": 48}, "no knob")],
)
def test_a_bad_portfolio_is_named(knobs, problem):
    with pytest.raises(InputError, match=problem):
        SPACE.parse(knobs)


@pytest.mark.parametrize(("relative", "kept"), [(0.795, False), (0.75, True)])
def test_a_portfolio_is_kept_only_if_it_beats_the_best_single_schedule(relative, kept):
    tuned = SINGLE.changed({"unroll": 2})
    finals = [Trial(s, Measurement(r, r)) for s, r in ((SINGLE, 1.0), (tuned, 0.8), (PAIR, relative))]
    assert fastest(finals, 1) == [tuned]
    assert winner(finals, SINGLE).schedule == (PAIR if kept else tuned)


def test_a_settled_search_pairs_its_best_at_a_length_that_splits_the_work():
    shapes = {"distribution": {"name": "uniform", "min": 10, "max": 120}}
    features = features_of(Workload.parse({"operator": ATTENTION.canonical(), "shapes": shapes}), HOST, 1)
    strategy, history = get_strategy("model", features), []
    for _ in range(5):
        for proposal in strategy.propose(SPACE, history, 8):
            cost = features(proposal.schedule)["issued_share"] + features(proposal.schedule)["loads_share"]
            history.append(Trial(proposal.schedule, Measurement(cost, cost)))
    paired = [(number, trial.schedule) for number, trial in enumerate(history) if is_portfolio(trial.schedule)]
    assert [number // 8 for number, _ in paired] == [3, 4]
    assert all(48 <= schedule["short_below"] <= 96 and schedule in SPACE for _, schedule in paired)
