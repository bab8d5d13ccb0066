"""What this board is."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ragtune.errors import InputError
from ragtune.runtime.target import Target, host_target, usable_cpus

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    """Its `backend` and `device_class` are the board's."""
    cpus: int
    memory_bytes: int
    timing: Literal["measured", "emulated", "simulated"] = "measured"


def probe(backend: str = "cpu", name: str | None = None) -> Device:
    """Describe this machine. The name defaults to the host's."""
    if backend != "cpu":
        raise InputError(f"there is no back end {backend!r}: the choices are cpu")
    return Device(name or socket.gethostname(), host_target(), usable_cpus(), memory_bytes())


def memory_bytes() -> int:
    """The machine's memory, capped by a container's limit."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):
            continue  # No such hierarchy, or "max".
    return min(limits)
