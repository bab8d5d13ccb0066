"""Reading /proc and /sys, where any file may be missing."""

from __future__ import annotations

import re
from pathlib import Path

CPU_FOLDER = "sys/devices/system/cpu"
_CPU_LIST = re.compile(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*")


def read_text(path: Path) -> str:
    """Empty if there is none to read."""
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return ""


def read_number(path: Path, base: int = 10) -> int:
    """0 if there is none to read."""
    try:
        return int(read_text(path), base)
    except ValueError:
        return 0


def cpu_list(text: str) -> set[int]:
    """CPUs as the kernel and `taskset` write them, such as `0-3,8`. Empty if the text is no such list."""
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",")] if _CPU_LIST.fullmatch(text) else []
    if any(ends[0] > ends[-1] for ends in ranges):
        return set()
    return {cpu for ends in ranges for cpu in range(ends[0], ends[-1] + 1)}
