"""The scale benchmarks at a small size. Their speed is not judged here."""

import pytest

from benchmarks.fleet import boards, storage

pytestmark = pytest.mark.full


def test_replaying_boards_get_work():
    busy = boards.measure(boards=3, jobs=1, strategy="random", trial_seconds=0.1, warm_up=5, seconds=15)
    assert 0 < busy.least_share <= busy.share <= 1


def test_made_up_rows_answer_every_request():
    stored, times = storage.measure(trials=2000, jobs=21, requests=2)
    assert (stored, "best, exact" in times) == (2000, True)
