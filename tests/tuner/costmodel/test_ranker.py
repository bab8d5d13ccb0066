import gzip
from dataclasses import replace

import numpy as np
import pytest
import xgboost

from tuner.costmodel import Examples, matrix_of
from tuner.costmodel.grading import Grade, grade, is_better
from tuner.costmodel.training import train


def examples(seed, scale=1.0, sign=1):
    """Speed falls with `waste`, `big` fails, and `size` says only which workload it is."""
    rng = np.random.default_rng(seed)
    rows = [{"waste": rng.random(), "big": float(rng.random() < 0.1), "size": seed} for _ in range(100)]
    rows = [row | ({"sometimes": rng.random()} if rng.random() < 0.5 else {}) for row in rows]
    speeds = [
        scale * (1 - row["big"]) * np.exp(-sign * 0.5 * row["waste"] - 0.1 * ("sometimes" in row)) for row in rows
    ]
    return Examples(str(seed), "", rows, np.array(speeds))


@pytest.fixture(scope="module")
def ranker():
    return train([examples(seed, scale=4.0**seed) for seed in range(4)], notes={"made": "here"})


def test_scores_are_those_that_xgboost_gives(ranker):
    rows = [*examples(9).rows, {}, {"waste": np.inf, "unknown": 1.0}]
    booster = xgboost.Booster(model_file=bytearray(gzip.decompress(ranker.saved)))
    expected = booster.predict(xgboost.DMatrix(matrix_of(rows, ranker.names), feature_names=ranker.names))
    np.testing.assert_allclose(ranker.scores(rows), expected, atol=1e-5)
    assert ranker.notes == {"made": "here"}


def test_an_unseen_workload_is_ranked_whatever_the_scale_of_the_others(ranker):
    unseen = examples(9)
    assert grade(ranker, unseen).rank_correlation > 0.95
    good, wasteful, failing = ranker.scores([{"waste": w, "big": b} for w, b in ((0.1, 0), (0.9, 0), (0.1, 1))])
    assert good - wasteful == pytest.approx(0.4, abs=0.05)
    assert failing < wasteful


def test_training_on_from_a_model_keeps_what_it_knew_and_learns_what_is_new(ranker):
    contrary = [examples(seed, sign=-1) for seed in (5, 6, 7)]
    safe = [
        Examples("", "", [row for row in each.rows if not row["big"]], each.speeds[each.speeds > 0])
        for each in contrary
    ]
    later, unseen = train(safe, ranker), examples(9, sign=-1)
    assert is_better([grade(later, unseen)], [grade(ranker, unseen)])
    assert np.diff(later.scores([{"waste": 0.5, "big": 0}, {"waste": 0.5, "big": 1}])) < -0.3


def test_training_on_from_a_model_learns_a_feature_that_is_newer_than_it(ranker):
    def renamed(seed):
        old = examples(seed)
        rows = [{"idle" if name == "waste" else name: value for name, value in row.items()} for row in old.rows]
        return replace(old, rows=rows)

    later = train([renamed(seed) for seed in (5, 6, 7)], ranker)
    assert 0.3 < grade(ranker, renamed(9)).rank_correlation < 0.7
    assert grade(later, renamed(9)).rank_correlation > 0.95


def test_regrets_are_over_the_fastest_trial(ranker):
    rows = [{"waste": waste, "big": 0} for waste in np.linspace(0.05, 0.95, 10)]
    speeds = np.array([1.0, 1, 1, 1, 1.6, 1, 1, 1, 1, 2.0])
    found = grade(ranker, Examples("", "", rows, speeds))
    assert (found.top_1_regret, found.top_8_regret, found.default_regret) == pytest.approx((1, 0.25, 1))
    assert grade(None, Examples("", "", rows, speeds)).rank_correlation == 0


@pytest.mark.parametrize(
    ("correlation", "regret", "better"), [(0.6, 0.02, True), (0.505, 0.0, False), (0.9, 0.1, False)]
)
def test_a_challenger_must_rank_clearly_better_and_pick_no_worse(correlation, regret, better):
    assert is_better([Grade("", "", 20, correlation, 0, regret, 0)], [Grade("", "", 20, 0.5, 0, 0.02, 0)]) == better
