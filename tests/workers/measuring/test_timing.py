import numpy as np
import pytest

from workers.measuring.timing import summarise


def test_large_batches_do_not_drown_small_ones():
    control, candidate = [1.0, 3.0, 1000.0], [0.5, 1.5, 1100.0]
    first, second = summarise(np.array([[control, candidate]]), [1, 1, 64], {1: 0.9, 64: 0.1})
    assert (first.relative, first.seconds) == (1.0, pytest.approx(0.9 * 2 + 100))
    assert second.relative == pytest.approx(0.9 * 0.5 + 0.1 * 1.1)
    assert second.by_batch_size == {1: 1.0, 64: 1100.0}
    assert second.control_seconds == pytest.approx(first.seconds)


def test_one_disturbed_pass_changes_nothing():
    passes = np.array([[[1.0], [0.8]], [[1.0], [7.0]], [[1.0], [0.8]]])
    assert summarise(passes, [8], {8: 1.0})[1].relative == pytest.approx(0.8)
