"""Memory for results and for scratch."""

from __future__ import annotations

import math
import sys
from collections import deque
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from ragtune.errors import RagtuneError
from ragtune.runtime.arrays import Array

_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 15
_WORTH_KEEPING = 1 << 20


def address_of(values: Array) -> int:
    try:
        return addressof(c_char.from_buffer(values))  # type: ignore[arg-type]  # a third of the cost of the other way
    except (TypeError, ValueError):  # read-only, empty or bfloat16
        return values.ctypes.data


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised memory. A large block starts on a cache line, so that no vector store straddles two."""
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < _WORTH_ALIGNING else _aligned(_bytes(size + _CACHE_LINE), shape, dtype)[0]


def _aligned(block: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """An array from the block's first whole cache line on, and its address."""
    start = address_of(block)
    skipped = -start % _CACHE_LINE
    return np.ndarray(shape, dtype, block, skipped), start + skipped


def _bytes(size: int) -> Array:
    try:
        return np.empty(size, np.uint8)
    except (MemoryError, ValueError):
        raise RagtuneError(f"this call needs {size:,} bytes at once, which is more memory than there is") from None


class ResultMemory:
    """Memory for results. A large block is used again once nothing refers to it.

    The system clears fresh pages one by one as they are first written, which can cost a tenth of a call.
    """

    def __init__(self) -> None:
        # Two, since `y = kernel(...)` in a loop still holds the last result while the next is computed.
        self._blocks: deque[Array] = deque(maxlen=2)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
        """An uninitialised array, and its address."""
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_ALIGNING:
            small = np.empty(shape, dtype)
            return small, address_of(small)
        if size < _WORTH_KEEPING:
            return _aligned(_bytes(size + _CACHE_LINE), shape, dtype)
        block = self._free_block(size + _CACHE_LINE)
        if block is None:
            block = _bytes(size + size // 8)  # the next batch may be a little longer
        taken = _aligned(block, shape, dtype)
        self._blocks.append(block)
        return taken

    def _free_block(self, size: int) -> Array | None:
        unshared = np.empty(0)
        for _ in range(2):
            try:
                block = self._blocks.popleft()
            except IndexError:
                break
            # Every view and every exported tensor holds a reference to the block itself.
            if sys.getrefcount(block) > sys.getrefcount(unshared):
                self._blocks.append(block)
            elif size <= len(block) <= 2 * size:
                return block
        return None
