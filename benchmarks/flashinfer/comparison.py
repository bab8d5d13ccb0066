"""Whether a kernel's result is the reference's."""

from __future__ import annotations

import numpy as np

from ragtune.runtime.arrays import Array

_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
"""As a share of the largest magnitude in a slice. In 16 bits, both sides round, and may fall one step apart."""
_MOST_SWAPPED = 0.005


def difference(found: Array, expected: Array, is_ranking: bool = False) -> str | None:
    """What is wrong, if anything. Each slice along the first axis has its own bound, so none hides behind another."""
    if found.dtype != expected.dtype or found.shape != expected.shape:
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if is_ranking:
        found = _unswapped(found, expected)
    tolerance = _TOLERANCES.get(expected.dtype.name, 0)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    magnitudes = np.abs(np.where(np.isfinite(expected), expected, 0))
    largest = magnitudes.max(axis=tuple(range(1, expected.ndim)), keepdims=True)
    wrong = ~np.isclose(found, expected, rtol=0, atol=tolerance * largest)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"differs in {wrong.sum():,} of {wrong.size:,} places: {list(at)} is {found[at]:g}, not {expected[at]:g}"


def _unswapped(found: Array, expected: Array) -> Array:
    """With neighbours that have changed places put back, if they are few."""
    crossed = (found[:, :-1] == expected[:, 1:]) & (found[:, 1:] == expected[:, :-1])
    rows, columns = np.nonzero(crossed & (found[:, :-1] != found[:, 1:]))
    mended = found.copy()
    if len(rows) <= _MOST_SWAPPED * found.size:
        mended[rows, columns], mended[rows, columns + 1] = found[rows, columns + 1], found[rows, columns]
    return mended
