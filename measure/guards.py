"""Arrays with guard zones on both sides, which show what a kernel wrote that it should not have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.ops.samples import aligned_empty

_GUARD_BYTES = 16 << 10
_POISON = np.uint32(0x7FE5_7FE5)
"""NaN as float32, bfloat16 and float16, with a payload that arithmetic on real data does not make."""
_LANES = 509
"""Checksums. A prime, so that a transposition or a shift moves words between them."""


class Guarded:
    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> None:
        """`zeroed` is for a result that a call writes only some of."""
        self._zeroed = zeroed
        size = math.prod(shape) * dtype.itemsize
        lines = -(-(size + 2 * _GUARD_BYTES) // (8 * _LANES))
        self.memory = aligned_empty((lines * 8 * _LANES,), np.dtype(np.uint8))
        """The array with its guard zones, as bytes."""
        self.start = _GUARD_BYTES
        self._end = _GUARD_BYTES + size
        self.array: Array = self.memory[_GUARD_BYTES : self._end].view(dtype).reshape(shape)
        self.poison()
        self._zones = self._guard_zones()
        self._sums: Array | None = None

    @classmethod
    def holding(cls, values: Array) -> Guarded:
        guarded = cls(values.shape, values.dtype)
        guarded.array[...] = values
        guarded._sums = guarded._checksums()
        return guarded

    def poison(self) -> None:
        self.memory.view(np.uint32).fill(_POISON)
        if self._zeroed:
            self.array[...] = 0

    def is_unchanged(self) -> bool:
        return self._sums is not None and np.array_equal(self._sums, self._checksums())

    def guards_are_intact(self) -> bool:
        return self._guard_zones() == self._zones

    def unwritten(self) -> Array:
        """Where the array still holds the poison."""
        bits = self.array.view(f"u{self.array.itemsize}")
        found: Array = bits == np.full(2, _POISON).view(bits.dtype)[0]
        return found

    def _guard_zones(self) -> tuple[bytes, bytes]:
        return self.memory[:_GUARD_BYTES].tobytes(), self.memory[self._end :].tobytes()

    def _checksums(self) -> Array:
        sums: Array = self.memory.view(np.uint64).reshape(-1, _LANES).sum(axis=0)
        return sums
