"""How extents fall into blocks, which is alike for every back end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.space import Knob

Sizes = NDArray[np.float64]


def round_up(size: int, block: int) -> int:
    return -(-size // block) * block


def round_each_up(sizes: Sizes, block: float) -> Sizes:
    return np.ceil(sizes / block) * block


def lengths_around(blocks: Iterable[int]) -> list[int]:
    """One short of each block, exactly it, and one over."""
    return sorted({block + offset for block in blocks for offset in (-1, 0, 1)})


def choices_up_to(choices: Sequence[int], size: float) -> tuple[int, ...]:
    """The choices that differ for this size: those below it, and the first that covers it."""
    return tuple(choices[: sum(choice < size for choice in choices) + 1])


def sized_knob(name: str, choices: Sequence[int], size: float, wanted: int, text: str) -> Knob:
    useful = choices_up_to(choices, size)
    return Knob(name, useful, min(wanted, useful[-1]), text)


def power_of_two_within(limit: float) -> int:
    """The largest that does not pass the limit, or 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def power_of_two_over(size: int) -> int:
    """The smallest that holds this many."""
    return 1 << max(size - 1, 0).bit_length()
