import os
import threading

import pytest

from tuner import cores


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "LOCK_FOLDER", tmp_path)


def test_timing_is_pinned_and_then_let_go():
    before = os.sched_getaffinity(0)
    with cores.reserve(1) as cpus:
        assert os.sched_getaffinity(0) == set(cpus)
        assert len(cpus) == 1
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize("other", [cores.spare, lambda: cores.reserve(1)], ids=["building", "timing"])
def test_others_wait_while_every_core_is_timing(other, monkeypatch):
    # Another process would not inherit the pinning, as this thread does.
    topology = cores._cores()
    monkeypatch.setattr(cores, "_cores", lambda: topology)
    entered = threading.Event()

    def enter():
        with other():
            entered.set()

    thread = threading.Thread(target=enter)
    with cores.reserve(len(os.sched_getaffinity(0))):
        thread.start()
        assert not entered.wait(0.2)
    assert entered.wait(30)
    thread.join()
