"""Memory for results, for scratch and for bound inputs."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from collections import deque
from ctypes import c_size_t
from typing import Any

import numpy as np

from ragtune.errors import RagtuneError
from ragtune.runtime.arrays import INT64, Array

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WORTH_KEEPING = 1 << 15
LONG_ROW = _WORTH_KEEPING // INT64.itemsize
"""From this many integers on, a copy's memory is used again."""
_UNSHARED_REFERENCES = (lambda kept: sys.getrefcount(kept[0]))((np.empty(0), 0))
"""What is counted for a block that only its tuple holds."""
_OBJECT_HEADER = object.__basicsize__
_pointer_at = c_size_t.from_address


def address_of(values: Array) -> int:
    """NumPy's `PyArray_DATA`, the first field of an array in its C interface. `.ctypes.data` takes a microsecond."""
    return _pointer_at(id(values) + _OBJECT_HEADER).value


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised memory to keep. It starts on a cache line, so that no vector or short row straddles two.

    A large block asks for huge pages, without which a gather misses the TLB on most rows.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        block = _bytes(size + _CACHE_LINE)
        return np.ndarray(shape, dtype, block, -address_of(block) % _CACHE_LINE)
    try:
        # NumPy asks for them too, but its block may be one that the heap has already filled with small pages.
        pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise _too_much(size) from None
    skipped = -address_of(np.frombuffer(pages, np.uint8)) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a system that has none
        pages.madvise(mmap.MADV_HUGEPAGE, skipped, size - size % _HUGE_PAGE)
    return np.ndarray(shape, dtype, pages, skipped)


def aligned_copy(values: Array) -> Array:
    copy = allocate(values.shape, values.dtype)
    copy[...] = values
    return copy


def _bytes(size: int) -> Array:
    try:
        return np.empty(size, np.uint8)
    except (MemoryError, ValueError):
        raise _too_much(size) from None


def _too_much(size: int) -> RagtuneError:
    return RagtuneError(f"this call needs {size:,} bytes at once, which is more memory than there is")


class ReusedMemory:
    """Memory for an array that each call makes. A large block is aligned, and used again once nothing refers to it.

    The system clears fresh pages one by one as they are first written, which can take longer than a small kernel.
    """

    def __init__(self) -> None:
        # Two, since `y = kernel(...)` in a loop still holds the last result while the next is computed.
        self._blocks: deque[tuple[Array, int]] = deque(maxlen=2)
        """Each with its address."""

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
        """An uninitialised array, and its address."""
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_KEEPING:
            small = np.empty(shape, dtype)
            return small, address_of(small)
        kept = self._free_block(size + _CACHE_LINE)
        if kept is None:
            block = _bytes(size + size // 8)  # the next batch may be a little longer
            kept = block, address_of(block)
        block, start = kept
        skipped = -start % _CACHE_LINE
        result = np.ndarray(shape, dtype, block, skipped)
        self._blocks.append(kept)
        return result, start + skipped

    def int64_copy(self, values: Array) -> tuple[Array, int]:
        copy, address = self.take(values.shape, INT64)
        copy[...] = values
        return copy, address

    def _free_block(self, size: int) -> tuple[Array, int] | None:
        for _ in range(2):
            try:
                kept = self._blocks.popleft()
            except IndexError:
                break
            # Every view and every exported tensor holds a reference to the block itself.
            if sys.getrefcount(kept[0]) > _UNSHARED_REFERENCES:
                self._blocks.append(kept)
            elif size <= len(kept[0]) <= 2 * size:
                return kept
        return None
