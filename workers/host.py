"""One machine as several boards: a process for each set of cores."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ragtune.errors import InputError
from ragtune.runtime.system_files import cpu_list
from ragtune.runtime.target import ROOT, allowed_cpus, host_clusters
from wire import lifetime

log = logging.getLogger(__name__)

_CLUSTERS = {"big": 0, "little": -1}


def parse_core_sets(texts: Sequence[str], root: Path = ROOT) -> list[set[int]]:
    """Each text is a list of CPUs as `taskset` takes it, or `big` or `little`."""
    if not hasattr(os, "sched_getaffinity"):
        raise InputError("--cores needs Linux")
    allowed = os.sched_getaffinity(0)
    sets: list[set[int]] = []
    for text in texts:
        cpus = _cluster(text, allowed, root) if text in _CLUSTERS else _listed(text)
        if cpus - allowed:
            usable = ",".join(map(str, sorted(allowed)))
            raise InputError(f"--cores names CPU {min(cpus - allowed)}, and this process may use only {usable}")
        if shared := cpus & set().union(*sets):
            raise InputError(f"CPU {min(shared)} is in two sets of --cores: boards must not share one")
        if len(kinds := [cluster.name for cluster in host_clusters(root) if cluster.cpus & cpus]) > 1:
            raise InputError(f"--cores {text} mixes {' and '.join(kinds)}: a board has one kind, such as big or little")
        sets.append(cpus)
    return sets


def default_cores(root: Path = ROOT) -> set[int] | None:
    """The fastest kind of core, if there are several: a time must not depend on where a thread happens to run."""
    kinds = [own for cluster in host_clusters(root) if (own := allowed_cpus() & cluster.cpus)]
    return kinds[0] if len(kinds) > 1 else None


def _listed(text: str) -> set[int]:
    if not (cpus := cpu_list(text)):
        raise InputError(f"--cores takes big, little, or CPU numbers such as 0-3 or 0,2,8-11, not {text!r}")
    return cpus


def _cluster(name: str, allowed: set[int], root: Path) -> set[int]:
    clusters = host_clusters(root)
    if len(clusters) < 2:
        needs = "an ARM CPU with big and little cores, or a hybrid one of Intel's"
        raise InputError(f"--cores {name} needs {needs}: give CPU numbers, such as 0-3")
    cpus = set(clusters[_CLUSTERS[name]].cpus)
    return cpus & allowed or cpus


def supervise(arguments: Sequence[str], name: str, cores: Sequence[str], as_json: bool) -> int:
    """Start again any board that is killed. When one is refused or stopped, end with its status."""
    parse_core_sets(cores)
    leaving = threading.Event()

    def start(cpus: str) -> subprocess.Popen[bytes]:
        suffix = cpus if cpus in _CLUSTERS else f"cpu{cpus}"
        own = [f"--cores={cpus}", f"--name={name}-{suffix}", "--json"]
        command = [sys.executable, "-P", "-m", "workers", *arguments, *own]
        environment = os.environ | {lifetime.LIFELINE: "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def stop_all() -> None:
        leaving.set()
        for board in boards.values():
            board.terminate()
        for board in boards.values():
            board.wait()

    boards = {cpus: start(cpus) for cpus in cores}
    lifetime.exit_when_told(stop_all)
    attached = [board.stdout.readline() for board in boards.values() if board.stdout]
    if as_json and all(attached):
        print(json.dumps([json.loads(line) for line in attached]), flush=True)
    while not leaving.is_set():
        for cpus, board in boards.items():
            if (status := board.poll()) is not None and status >= 0:
                stop_all()
                return status
            if status is not None and not leaving.is_set():
                log.warning("the board on CPUs %s was killed by signal %s, and starts again", cpus, -status)
                boards[cpus] = start(cpus)
        time.sleep(0.5)
    stop_all()
    return 0
