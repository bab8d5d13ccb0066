import numpy as np
import pytest

from ragtune.runtime.text_settings import Text
from tuner.graph.quality.fidelity import damage, judge

VECTORS, SCORES = Text(max_length=9, embedding="out"), Text(max_length=9, score="out")


def noisy(shape, noise, seed=0):
    wanted, error = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    return wanted + noise * error, wanted


def test_vectors_are_judged_by_their_mean_cosine_and_their_neighbours():
    found, wanted = noisy((40, 24), 0.3)
    found *= np.linspace(0.1, 9, 40)[:, None]
    units = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (found, wanted)]
    nearest = [[set(np.argsort(-row)[1:11]) for row in each @ each.T] for each in units]
    fidelity = judge(VECTORS, found, wanted, 40)
    assert (fidelity.metric, fidelity.held_out) == ("cosine", 40)
    assert fidelity.measured == pytest.approx((units[0] * units[1]).sum(1).mean())
    assert fidelity.top10_overlap == pytest.approx(np.mean([len(a & b) / 10 for a, b in zip(*nearest, strict=True)]))
    assert 0.5 < fidelity.top10_overlap < 1 == judge(VECTORS, wanted, wanted, 40).top10_overlap


def test_scores_must_correlate_before_and_after_their_sigmoid():
    found, wanted = (each * 4 for each in noisy((60, 1), 0.2))
    plain = np.corrcoef(found[:, 0], wanted[:, 0])[0, 1]
    squashed = np.corrcoef(*(1 / (1 + np.exp(-each[:, 0])) for each in (found, wanted)))[0, 1]
    assert judge(SCORES, 3 * found + 1, wanted, 60).measured == pytest.approx(plain)
    assert squashed < plain
    assert judge(SCORES.model_copy(update={"activation": "sigmoid"}), found, wanted, 60).measured == pytest.approx(
        squashed
    )
    assert damage(SCORES, found[:30], wanted) == pytest.approx(1 - plain, rel=0.5)


@pytest.mark.parametrize("text", [VECTORS, SCORES])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_output_that_is_not_finite_has_the_worst_quality(text, bad):
    found, wanted = noisy((20, 4), 0)
    found[3, 1] = bad
    assert judge(text, found, wanted, 20).measured == -1 and damage(text, found, wanted) == 2
