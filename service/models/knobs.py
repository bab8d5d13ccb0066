"""A model's schedule is its kernels' schedules side by side: `3.tile_rows` is a knob of kernel 3."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ragtune.errors import InputError


def joined(schedules: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{at}.{name}": value for at, schedule in enumerate(schedules) for name, value in schedule.items()}


def of_kernel(knobs: Mapping[str, Any], kernel: int) -> dict[str, Any]:
    prefix = f"{kernel}."
    return {name.removeprefix(prefix): value for name, value in knobs.items() if name.startswith(prefix)}


def split(knobs: Mapping[str, Any], names: Sequence[set[str]]) -> list[dict[str, Any]]:
    """Each kernel's part, given the names of its knobs. A knob without a number is for every kernel that has it."""
    for name in knobs:
        number, dot, _ = name.partition(".")
        is_numbered = dot and number in map(str, range(len(names)))
        if not is_numbered and not any(name in known for known in names):
            raise InputError(
                f"no kernel of this model has the knob {name!r}: the knobs are {', '.join(sorted(set().union(*names)))}"
                f", alone or after a kernel's number from 0 to {len(names) - 1} and a dot"
            )
    return [
        {name: value for name, value in knobs.items() if name in known} | of_kernel(knobs, at)
        for at, known in enumerate(names)
    ]
