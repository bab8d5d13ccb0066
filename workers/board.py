"""What this board is."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ragtune.runtime.control_groups import within_memory_limit
from ragtune.runtime.target import ROOT, Target


@dataclass(frozen=True)
class Board:
    target: Target
    """Its `backend` and `device_class` are the board's."""
    cpus: int
    memory_bytes: int
    timing: Literal["measured", "emulated", "simulated"] = "measured"
    hardware: str = ""
    """What it is, in a line for people."""
    role: Literal["both", "measure", "build"] = "both"
    builds_for: tuple[str, ...] = ()


def memory_bytes(root: Path = ROOT) -> int:
    """The machine's memory, capped by the limit of this process's container or service."""
    return within_memory_limit(psutil.virtual_memory().total, root)
