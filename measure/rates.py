"""A core's peak and its bandwidth, measured with NumPy, since a board that only runs kernels has no compiler."""

from __future__ import annotations

import functools

import numpy as np
from threadpoolctl import threadpool_limits

from measure.timing import seconds_of
from tuner.trial import Rates

_SIDE = 256
_BYTES = 64 << 20


@functools.cache
def host_rates() -> Rates:
    """It takes some hundredths of a second."""
    square, stream = np.ones((_SIDE, _SIDE), np.float32), np.ones(_BYTES // 4, np.float32)
    product = np.empty_like(square)
    with threadpool_limits(1):
        multiplying = seconds_of(lambda: np.matmul(square, square, out=product), passes=4)
    return Rates(_SIDE**3 / multiplying, _BYTES / seconds_of(stream.max, passes=2))
