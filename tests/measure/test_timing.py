import itertools

import numpy as np
import pytest

from measure.timing import FINAL, TRIAL, Effort, SelfTimed, Timing, is_enough, summarise, time_in_turns


def test_large_batches_do_not_drown_small_ones():
    control, candidate = [1.0, 3.0, 1000.0], [0.5, 1.5, 1100.0]
    first, second = summarise(np.array([[control, candidate]]), [1, 1, 64], {1: 0.9, 64: 0.1})
    assert (first.relative, first.seconds) == (1.0, pytest.approx(0.9 * 2 + 100))
    assert second.relative == pytest.approx(0.9 * 0.5 + 0.1 * 1.1)
    assert second.by_batch_size == {1: 1.0, 64: 1100.0}
    assert second.seconds / second.relative == pytest.approx(first.seconds)


def test_one_disturbed_pass_changes_nothing():
    passes = np.array([[[1.0], [0.8]], [[1.0], [7.0]], [[1.0], [0.8]]])
    assert summarise(passes, [8], {8: 1.0})[1].relative == pytest.approx(0.8)


def trial(relative, noise):
    return [Timing(1.0), Timing(relative, relative, noise)]


@pytest.mark.parametrize(
    ("relative", "noise", "leader", "passes"),
    [
        (2.5, 0.02, 1.0, 1),
        (1.4, 0.02, 1.0, 2),
        (1.0, 0.02, 0.7, 2),
        (1.15, 0.02, 1.0, 3),
        (0.7, 0.02, 1.0, 21),
        (1.0, 0.001, 1.0, 6),
        (1.01, 0.02, 1.0, 61),
        (0.71, 0.02, 0.7, 61),
    ],
)
def test_losers_get_few_passes_and_close_races_many(relative, noise, leader, passes):
    taken = next(n for n in range(1, 100) if is_enough(trial(relative, noise), n, n * 0.0099, TRIAL, leader))
    assert taken == passes


def test_a_final_drops_nobody_and_goes_on_while_its_first_two_are_too_close_to_call():
    apart, close = ([*trial(0.8, 0.01), Timing(other, other, 0.01)] for other in (3.0, 0.81))
    assert not is_enough(apart, 4, 0.5, FINAL, 1.0)
    assert is_enough(apart, 20, 2.0, FINAL, 1.0)
    assert not is_enough(close, 20, 2.0, FINAL, 1.0)
    assert is_enough(close, 50, 5.0, FINAL, 1.0)


def test_a_fixed_effort_makes_its_passes_and_nobody_always_follows_the_same_kernel():
    turns = []
    calls = [[SelfTimed(lambda seconds=seconds: seconds)] for seconds in (1.0, 3.0, 0.5, 2.0)]
    found = time_in_turns(calls, Effort(0.0, 12), turns.append)
    assert [(each.seconds, each.passes) for each in found] == [(1.0, 12), (3.0, 12), (0.5, 12), (2.0, 12)]
    assert {before for before, kernel in itertools.pairwise(turns) if kernel == 0} >= {1, 2, 3}
