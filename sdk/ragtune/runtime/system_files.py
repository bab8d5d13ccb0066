"""Reading /proc and /sys, where any file may be missing."""

from __future__ import annotations

from pathlib import Path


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
