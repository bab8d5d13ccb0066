"""The limits that a container, a systemd service or a batch system sets, through cgroup v2 or v1."""

from __future__ import annotations

import math
import re
from pathlib import Path

from ragtune.runtime.system_files import read_number, read_text

_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def within_cpu_quota(cpus: int, root: Path = Path("/")) -> int:
    quotas = [_quota(group) for group in _groups(root, "cpu")]
    return min([cpus, *filter(None, quotas)])


def within_memory_limit(size: int, root: Path = Path("/")) -> int:
    limits = [read_number(group / name) for group in _groups(root, "memory") for name in _MEMORY_LIMITS]
    return min([size, *filter(None, limits)])


def _groups(root: Path, controller: str) -> set[Path]:
    """This process's groups, and those above them. In a container the top one is its own."""
    mount = root / "sys/fs/cgroup"
    folders = {mount, mount / controller}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            folders |= {mount / controllers / group for group in (Path(path), *Path(path).parents)}
    return folders


def _quota(group: Path) -> int | None:
    parts = read_text(group / "cpu.max").split() or [
        read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    if len(parts) == 2 and all(part.isdecimal() and int(part) for part in parts):
        return math.ceil(int(parts[0]) / int(parts[1]))
    return None
