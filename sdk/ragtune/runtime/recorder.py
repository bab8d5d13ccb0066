"""Counting the lengths that a kernel or model sees. A call only queues its offsets; NumPy counts many at once."""

from __future__ import annotations

import json
import os
import threading
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune import files
from ragtune.errors import InputError
from ragtune.limits import MAX_BATCH_SIZE, MAX_LENGTH
from ragtune.shapes import Entry, histogram_key

_QUEUED_LENGTHS = 8192
"""Enough to share out NumPy's cost of a call, and few enough that counting them is a short pause."""
_LENGTHS_LIKE_A_CALL = 16
"""A queued call takes about as long to count as this many lengths."""
_MOST_ROWS = 1 << 16
_MOST_SIZES = 8
_MOST_BATCHES = 1024

_COUNTING = threading.RLock()
"""A fork waits for it, or the child would have half a count and a lock that no thread of its own will release."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_COUNTING.acquire, after_in_parent=_COUNTING.release, after_in_child=_COUNTING.release)

Rows = NDArray[np.int64]
"""A row for each segment, and a column for each offsets argument."""


class LengthRecord:
    """The lengths of a kernel's calls, in bounded memory. Any thread may use it while others call the kernel."""

    def __init__(self, arguments: Sequence[str], segments: int | None) -> None:
        self._arguments = tuple(arguments)
        # Where each segment is a group of its own, such as an expert, a batch's make-up matters.
        self._kind: type[_BatchSample | _RowCounts | _LengthCounts]
        self._kind = _BatchSample if (segments or 1) > 1 else _RowCounts if len(arguments) > 1 else _LengthCounts
        self._queue: deque[Mapping[str, array[int]]] = deque()
        self._queued = 0
        self.clear()

    def add(self, offsets: Mapping[str, array[int]], segments: int) -> None:
        """For the kernel, which gives its own checked copy of the offsets."""
        if segments:
            self._queue.append(offsets)
            self._queued += segments + _LENGTHS_LIKE_A_CALL
            if self._queued >= _QUEUED_LENGTHS and _COUNTING.acquire(blocking=False):
                try:
                    self._count_queue()
                finally:
                    _COUNTING.release()

    def clear(self) -> None:
        """Forget what has been seen."""
        with _COUNTING:
            self._queue.clear()
            self._tally = self._kind()
            self._sizes: Counter[int] = Counter()

    @property
    def calls(self) -> int:
        """Those with at least one segment."""
        with _COUNTING:
            self._count_queue()
            return self._sizes.total()

    def shapes(self) -> dict[str, Any]:
        """What has been seen, as a workload's `shapes`."""
        with _COUNTING:
            self._count_queue()
            if not self._sizes:
                raise InputError("no lengths are recorded yet: call the kernel first")
            if isinstance(self._tally, _BatchSample):
                return {"batches": [list(map(self._entry, batch.tolist())) for batch in self._tally.batches]}
            counts = self._tally.counted()
            histogram = {histogram_key(self._entry(row)): count for row, count in counts}
            return {"batch_size": _few_sizes(self._sizes), "histogram": histogram}

    def save(self, path: files.FilePath) -> Path:
        """Write a file that `--lengths` reads. It replaces the last one in one step."""
        return files.write_bytes(path, json.dumps(self.shapes()).encode() + b"\n")

    def _entry(self, row: Sequence[int]) -> Entry:
        return row[0] if len(row) == 1 else dict(zip(self._arguments, row, strict=True))

    def _count_queue(self) -> None:
        self._queued = 0
        calls = [self._queue.popleft() for _ in range(len(self._queue))]
        if not calls:
            return
        first = self._arguments[0]
        sizes = [len(call[first]) - 1 for call in calls]
        joined = [np.frombuffer(b"".join([call[name] for call in calls]), np.int64) for name in self._arguments]
        seams = np.cumsum(np.add(sizes[:-1], 1), dtype=np.int64) - 1
        rows = np.array([np.delete(offsets[1:] - offsets[:-1], seams) for offsets in joined]).T
        self._sizes.update(sizes)
        self._tally.add(np.minimum(rows, MAX_LENGTH), len(calls))


class _LengthCounts:
    """Of one offsets argument. It takes 8 bytes for each length up to the longest."""

    def __init__(self) -> None:
        self._counts = np.zeros(0, np.int64)

    def add(self, rows: Rows, calls: int) -> None:
        shorter, self._counts = sorted((np.bincount(rows[:, 0]), self._counts), key=len)
        self._counts[: len(shorter)] += shorter

    def counted(self) -> list[tuple[tuple[int, ...], int]]:
        return [((length,), int(self._counts[length])) for length in np.flatnonzero(self._counts).tolist()]


class _RowCounts:
    """Exact until it has 65,536 different rows. Lengths are then rounded down to fewer significant bits."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._bits = MAX_LENGTH.bit_length()

    def add(self, rows: Rows, calls: int) -> None:
        self._counts.update(zip(*self._rounded(rows).T.tolist(), strict=True))
        while len(self._counts) > _MOST_ROWS and self._bits > 1:
            self._bits = min(self._bits - 1, 8)
            fine, self._counts = self._counts, Counter()
            for row, count in zip(self._rounded(np.array(list(fine))).tolist(), fine.values(), strict=True):
                self._counts[tuple(row)] += count

    def counted(self) -> list[tuple[tuple[int, ...], int]]:
        return sorted(self._counts.items())

    def _rounded(self, rows: Rows) -> Rows:
        if self._bits == MAX_LENGTH.bit_length():
            return rows
        dropped = np.maximum(np.frexp(rows)[1] - self._bits, 0)
        rounded: Rows = rows >> dropped << dropped
        return rounded


class _BatchSample:
    """A reservoir: every batch seen is as likely as any other to be in it."""

    def __init__(self) -> None:
        self.batches: list[Rows] = []
        self._seen = 0
        self._rng = np.random.default_rng(0)

    def add(self, rows: Rows, calls: int) -> None:
        batches = rows.reshape(calls, -1, rows.shape[1])
        free = min(_MOST_BATCHES - len(self.batches), calls)
        self.batches += list(batches[:free].copy())
        places = self._rng.integers(self._seen + 1 + np.arange(free, calls))
        for at in np.flatnonzero(places < _MOST_BATCHES).tolist():
            self.batches[places[at]] = batches[free + at].copy()
        self._seen += calls


def _few_sizes(sizes: Counter[int]) -> dict[str, int]:
    """A job times every batch size, so many are merged: those within a power of two become their mean."""
    groups: dict[int, list[int]] = {}
    for size in sorted(sizes):
        groups.setdefault(size if len(sizes) <= _MOST_SIZES else (size - 1).bit_length(), []).append(size)
    merged: Counter[str] = Counter()
    for group in groups.values():
        calls = sum(sizes[size] for size in group)
        merged[str(min(round(sum(size * sizes[size] for size in group) / calls), MAX_BATCH_SIZE))] += calls
    return dict(merged)
