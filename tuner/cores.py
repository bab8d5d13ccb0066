"""Sharing a host's cores, so that nothing of ours runs on a core while it times a kernel.

Each physical core has a lock file. Timing holds its cores' locks; building and training each hold another's.
The system drops a lock when its process dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import random
import re
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

LOCK_FOLDER = Path("/tmp")
"""Not TMPDIR, which differs from user to user."""

_TASKS = Path("/proc/self/task")


@contextlib.contextmanager
def reserve(count: int) -> Iterator[list[int]]:
    """Wait for `count` CPUs, on as many cores as there are, and pin the whole process to them."""
    cores = _cores()
    with _locked(list(reversed(cores)), min(count, len(cores))) as held:
        ranked = sorted((rank, cpu) for core in held for rank, cpu in enumerate(cores[core]))
        cpus = [cpu for _, cpu in ranked[:count]]
        with _pinned(cpus, whole_process=True):
            yield cpus


@contextlib.contextmanager
def spare() -> Iterator[None]:
    """Wait for a free core, and pin this thread to it, with any process that it starts."""
    cores = _cores()
    with _locked(list(cores), 1) as held, _pinned(cores[held[0]], whole_process=False):
        yield


def settle(patience: float = 0.5) -> None:
    """Wait until this process's other threads sleep: a pool that still spins would slow whatever is timed next."""
    if not _TASKS.is_dir():
        time.sleep(patience / 10)
        return
    deadline, me = time.monotonic() + patience, threading.get_native_id()
    for thread in _threads():
        while thread != me and _is_running(thread) and time.monotonic() < deadline:
            os.sched_yield()  # A core that slept would start the next turn slow.


def _threads() -> list[int]:
    return [int(name) for name in os.listdir(_TASKS)]


def _is_running(thread: int) -> bool:
    try:
        return (_TASKS / str(thread) / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
    except (OSError, IndexError):
        return False


def _cores() -> dict[int, list[int]]:
    """The CPUs that this process may use, by physical core."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[int, list[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault(_core_of(cpu), []).append(cpu)
    return cores


@functools.cache
def _core_of(cpu: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(re.split("[,-]", siblings)[0])
    except (OSError, ValueError):
        return cpu


@contextlib.contextmanager
def _locked(cores: list[int], count: int) -> Iterator[list[int]]:
    """All or none, so that two processes that each want several cores cannot hold one another up for ever."""
    while True:
        with contextlib.ExitStack() as files:
            held = []
            for core in cores:
                descriptor = _open_lock(core)
                files.callback(os.close, descriptor)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    held.append(core)
                if len(held) == count:
                    yield held
                    return
        time.sleep(random.Random().uniform(0.005, 0.02))


def _open_lock(core: int) -> int:
    path, flags = LOCK_FOLDER / f"ragtune-core-{core}.lock", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    # In a sticky folder, O_CREAT is refused on another user's file, even to read it.
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
        return descriptor
    return os.open(path, flags)


@contextlib.contextmanager
def _pinned(cpus: Collection[int], whole_process: bool) -> Iterator[None]:
    if not hasattr(os, "sched_setaffinity"):
        yield
        return

    def pin(to: Collection[int]) -> None:
        for thread in _threads() if whole_process else [0]:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, to)

    before = os.sched_getaffinity(0)
    pin(cpus)
    try:
        yield
    finally:
        pin(before)
