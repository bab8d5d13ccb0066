"""The bytes a second that some CPUs move together, through data of a given size: a cache's rate, or the memory's."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import threadpool_limits

from measure.timing import Call
from tuner.ops.samples import aligned_empty

_ROW = 1024
"""Floats. A thread's data is an even number of such rows."""
_LEAST_BYTES = 32 << 10
"""For each thread."""
_MOST_BYTES = 192 << 20
"""For all threads. A larger footprint comes from memory as this one does."""
_SAMPLE_BYTES = 32 << 20
"""A thread goes over its data until it has moved this much, so that the cost of a call does not count."""
_PASSES = 3


def bandwidth(footprint: float, cpus: Sequence[int]) -> float:
    """The best of several ways to go over the data, since no one loop is fastest at every level of every CPU."""
    own_bytes = max(min(footprint, _MOST_BYTES) / len(cpus), _LEAST_BYTES)
    rows = 2 * int(own_bytes / (2 * 4 * _ROW))
    repeats = max(_SAMPLE_BYTES // (4 * _ROW * rows), 1)
    stream = functools.partial(_stream, rows, repeats, threading.Barrier(len(cpus)))
    with threadpool_limits(1), ThreadPoolExecutor(len(cpus)) as pool:
        seconds = np.array(list(pool.map(stream, cpus)))
    return float(4 * _ROW * rows * repeats * len(cpus) / seconds.max(axis=0).min())


def _stream(rows: int, repeats: int, together: threading.Barrier, cpu: int) -> list[float]:
    """The seconds of each sample. All threads start each one together, so that they compete as a kernel's do."""
    seconds = []
    try:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {cpu})
        for loop in _loops(rows, repeats):
            for _ in range(_PASSES):
                together.wait()
                started = time.perf_counter()
                loop()
                seconds.append(time.perf_counter() - started)
    except BaseException:
        together.abort()
        raise
    return seconds


def _loops(rows: int, repeats: int) -> list[Call]:
    """Reading one stream, reading several, and copying one half to the other. NumPy lets threads run at once."""
    data = aligned_empty((rows, _ROW), np.dtype(np.float32))
    data.fill(1)
    again = as_strided(data, (repeats, *data.shape), (0, *data.strides))
    flat = as_strided(data, (repeats, data.size), (0, data.itemsize))
    source, destination = np.split(data, 2)

    def copy() -> None:
        for _ in range(repeats):
            np.copyto(destination, source)

    return [
        functools.partial(np.max, flat.view(np.int32), axis=1),
        functools.partial(np.matmul, again, np.ones(_ROW, np.float32)),
        copy,
    ]
