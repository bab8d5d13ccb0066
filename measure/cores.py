"""Sharing a host's cores, so that nothing of ours runs on a core while it times a kernel.

Each physical core has a lock file. Timing holds its cores' locks; building and training each hold another's.
The system drops a lock when its process dies. A holder may be stopped, slow or another user's, so a wait has an end,
after which the cores are shared.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from ragtune.runtime.target import fastest_cluster, host_clusters

LOCK_FOLDER = Path("/tmp")
"""Not TMPDIR, which differs from user to user."""

PATIENCE_SECONDS = 300.0

on_long_wait: Callable[[str], None] = functools.partial(logging.getLogger(__name__).warning, "waiting for %s")
"""It is told what is waited for, and who has it. A process whose log nobody reads replaces it."""

_QUIET_SECONDS = 5.0
_MOST_NAMED = 3
_TASKS, _LOCKS = Path("/proc/self/task"), Path("/proc/locks")
_out_of_patience = threading.Event()
"""Set until cores are next found free, so that one stuck holder costs one wait, and not one for each trial."""


@contextlib.contextmanager
def reserve(count: int) -> Iterator[list[int]]:
    """Wait for `count` CPUs, on as many cores as there are, and pin the whole process to them. Big cores go first."""
    cores = _cores()
    if cluster := fastest_cluster([cpu for cpus in cores.values() for cpu in cpus]):
        big = {core: cpus for core, cpus in cores.items() if core in cluster.cpus}
        if sum(map(len, big.values())) >= count:  # A busy big core is waited for: a little one would time differently.
            cores = big
    ranks = {cpu: rank for rank, cluster in enumerate(host_clusters()) for cpu in cluster.cpus}
    with _locked(sorted(cores, key=lambda core: (ranks.get(core, 0), -core)), min(count, len(cores))) as held:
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
    started, has_told = time.monotonic(), False
    with contextlib.ExitStack() as files:
        locks = {core: lock for core in cores if (lock := _open_lock(core)) is not None}
        for lock in locks.values():
            files.callback(os.close, lock)
        wanted = min(count, len(locks))
        while len(held := _take(locks, wanted)) < wanted:
            waited = time.monotonic() - started
            if waited > PATIENCE_SECONDS or _out_of_patience.is_set():
                _out_of_patience.set()
                break
            for core in held:
                fcntl.flock(locks[core], fcntl.LOCK_UN)
            if waited > _QUIET_SECONDS and not has_told:
                has_told = True
                on_long_wait(_describe_wait(count, locks.values()))
            time.sleep(random.Random().uniform(0.005, 0.02))
        else:
            _out_of_patience.clear()
        yield [*held, *(core for core in cores if core not in held)][:count]


def _take(locks: Mapping[int, int], count: int) -> list[int]:
    held: list[int] = []
    for core, lock in locks.items():
        if len(held) < count:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.append(core)
    return held


def _open_lock(core: int) -> int | None:
    """None if it cannot be had: the folder is read-only, say, or something else has the file's name."""
    path, flags = LOCK_FOLDER / f"ragtune-core-{core}.lock", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    # In a sticky folder, O_CREAT is refused on another user's file, even to read it.
    with contextlib.suppress(OSError):
        lock = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        with contextlib.suppress(OSError):
            os.fchmod(lock, 0o444)
        return lock
    with contextlib.suppress(OSError):
        return os.open(path, flags)
    return None


def _describe_wait(count: int, locks: Iterable[int]) -> str:
    inodes, holders = {str(os.fstat(lock).st_ino) for lock in locks}, []
    with contextlib.suppress(OSError):
        held = re.findall(r"^\d+: FLOCK +\w+ +WRITE +(\d+) +\w+:\w+:(\d+)", _LOCKS.read_text(), re.MULTILINE)
        for pid in sorted({int(pid) for pid, inode in held if inode in inodes})[:_MOST_NAMED]:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                state = ", stopped" if process.status() == psutil.STATUS_STOPPED else ""
                holders.append(f"process {pid} ({process.name()!a:.30} of {process.username()!a:.40}{state})")
    wanted = "a free core" if count == 1 else f"{count} free cores"
    source = " and ".join(holders) or "another ragtune process"
    return f"{wanted} from {source}; after {PATIENCE_SECONDS:g} s it goes on beside them"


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
