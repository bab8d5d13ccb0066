"""A portfolio is a schedule that holds a second one, for short sequences. The kernel picks as it runs.

{"tile_rows": 6, "key_block": 96, "short_below": 32, "short.tile_rows": 8}
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

THRESHOLD = "short_below"
PREFIX = "short."
THRESHOLDS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096)

T = TypeVar("T")


def is_portfolio(schedule: Mapping[str, object]) -> bool:
    return THRESHOLD in schedule


def long_side(schedule: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in schedule.items() if name != THRESHOLD and not name.startswith(PREFIX)}


def short_side(schedule: Mapping[str, T]) -> dict[str, T]:
    changes = {name.removeprefix(PREFIX): value for name, value in schedule.items() if name.startswith(PREFIX)}
    return long_side(schedule) | changes
