import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from measure import cores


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


HOLDER = """
import os, sys, pathlib
from measure import cores
cores.LOCK_FOLDER = pathlib.Path(sys.argv[1])
with cores.reserve(len(os.sched_getaffinity(0))):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Another process, which has every core."""
    monkeypatch.setattr(cores, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(cores, "_out_of_patience", threading.Event())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], umask=0o077, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_stopped_holder_is_named_and_waited_for_once(holder, monkeypatch, until):
    told = []
    monkeypatch.setattr(cores, "on_long_wait", told.append)
    monkeypatch.setattr(cores, "PATIENCE_SECONDS", 0.5)
    holder.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    for _ in range(3):
        with cores.reserve(1) as cpus:
            assert os.sched_getaffinity(0) == set(cpus)
    [words] = told
    assert f"a free core from process {holder.pid} (" in words and "stopped" in words


def test_a_killed_holder_frees_its_cores_for_any_user(holder, monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "on_long_wait", lambda _: holder.kill())
    with cores.spare():
        assert holder.wait() == -signal.SIGKILL and not cores._out_of_patience.is_set()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.lock")} == {0o444}


def test_work_goes_on_where_locks_cannot_be_had(tmp_path, monkeypatch):
    for core in cores._cores():
        (tmp_path / f"ragtune-core-{core}.lock").symlink_to(tmp_path / "anothers")
    for folder in (tmp_path, tmp_path / "missing"):
        monkeypatch.setattr(cores, "LOCK_FOLDER", folder)
        with cores.reserve(1) as cpus:
            assert os.sched_getaffinity(0) == set(cpus)
    assert not (tmp_path / "anothers").exists()
