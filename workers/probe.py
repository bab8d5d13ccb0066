"""What this board is."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ragtune.runtime.target import Target
from workers.backends import equipment

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    """Its `backend` and `device_class` are the board's."""
    cpus: int
    memory_bytes: int
    timing: Literal["measured", "emulated", "simulated"] = "measured"
    hardware: str = ""
    """What it is, in a line for people."""
    role: Literal["both", "measure", "build"] = "both"
    builds_for: tuple[str, ...] = ()


def probe(backend: str = "cpu", name: str | None = None) -> Device:
    """Describe this machine. The name defaults to the host's."""
    return equipment(backend).probe(name or socket.gethostname())


def memory_bytes() -> int:
    """The machine's memory, capped by a container's limit."""
    limits = [int(psutil.virtual_memory().total)]
    for path in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):
            continue  # No such hierarchy, or "max".
    return min(limits)
