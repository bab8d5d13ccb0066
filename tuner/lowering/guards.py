"""A kernel may hold several variants, each with an algorithm of its own. A guard says which segments one computes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class LengthRange:
    """The shortest of a segment's lengths under these offsets is at least `low`, and below `high` if that is set."""

    offsets: tuple[str, ...]
    low: int = 0
    high: int | None = None

    def __str__(self) -> str:
        length = f"length in {' or '.join(self.offsets)}"
        if self.high is None:
            return f"length in {' and '.join(self.offsets)} >= {self.low}"
        return f"{self.low} <= {length} < {self.high}" if self.low else f"{length} < {self.high}"


Guard = tuple[LengthRange, ...]
"""All must hold. With none, every segment is chosen."""


def narrowed(guard: Guard, new: LengthRange) -> Guard | None:
    """None if no segment could pass both."""
    old = next((each for each in guard if each.offsets == new.offsets), new)
    highs = [high for high in (old.high, new.high) if high is not None]
    both = LengthRange(new.offsets, max(old.low, new.low), min(highs, default=None))
    if both.high is not None and both.low >= both.high:
        return None
    return (*(each for each in guard if each.offsets != new.offsets), both)


def chosen(guard: Guard, lengths: Mapping[str, Any]) -> Any:
    """For a segment's lengths, or for arrays of them."""
    result = np.ones(np.shape(next(iter(lengths.values()))), bool)
    for each in guard:
        length = functools.reduce(np.minimum, (lengths[name] for name in each.offsets))
        result &= (length >= each.low) & (length < (each.high or np.inf))
    return result


def describe_guard(guard: Guard) -> str:
    return f"where {' and '.join(map(str, guard))}"
