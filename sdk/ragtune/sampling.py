"""Drawing batches from canonical shapes. Arrays here have one column for each offsets argument, sorted by name."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import InputError
from ragtune.shapes import Shapes

_HOLD_OUT_ONE_IN = 4
_POINTS = 4096


def batch_weights(shapes: Shapes) -> dict[int, float]:
    counts = shapes.batch_size or {str(size): len(same) for size, same in shapes.tabulated.batches.items()}
    total = sum(counts.values())
    return {int(size): counts[size] / total for size in sorted(counts, key=int)}


def counted_rows(shapes: Shapes) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The distinct rows of a sample or of recorded batches, in order, and how often each occurs.

    Evenly spaced quantiles stand for a parametric distribution.
    """
    if shapes.distribution:
        lengths, counts = np.unique(shapes.distribution.at((np.arange(_POINTS) + 0.5) / _POINTS), return_counts=True)
        return lengths[:, None], counts.astype(np.float64)
    return shapes.tabulated.rows, shapes.tabulated.counts


def rows_at(shapes: Shapes, quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
    if shapes.distribution:
        return shapes.distribution.at(quantiles)[:, None]
    rows, counts = counted_rows(shapes)
    below = np.cumsum(counts)
    chosen: NDArray[np.int64] = rows[np.searchsorted(below[:-1], quantiles * below[-1], side="right")]
    return chosen


def draw(shapes: Shapes, batch_size: int, count: int, seed: int, held_out: bool) -> NDArray[np.int64]:
    """Lengths by batch, segment and argument."""
    rng = np.random.default_rng([seed % 2**64, batch_size, held_out])
    if shapes.batches:
        pool = _recorded(shapes, batch_size, held_out)
        return pool[np.resize(rng.permutation(len(pool)), count)]
    # One draw from each equal slice of the distribution: a few batches then stand for all of it, long tail included.
    total = batch_size * count
    rows = rows_at(shapes, (rng.permutation(total) + rng.random(total)) / max(total, 1))
    return rows.reshape(count, batch_size, rows.shape[1])


def _recorded(shapes: Shapes, batch_size: int, held_out: bool) -> NDArray[np.int64]:
    batches = shapes.tabulated.batches.get(batch_size)
    if batches is None:
        raise InputError(f"no recorded batch has size {batch_size}: the sizes are {list(batch_weights(shapes))}")
    # Batches are sorted, so equal ones are neighbours, and get one number and one side of the split.
    number = np.concatenate([[0], np.cumsum((batches[1:] != batches[:-1]).any(axis=(1, 2)))])
    held = number % _HOLD_OUT_ONE_IN == 2
    if number[-1] + 1 < _HOLD_OUT_ONE_IN or held.mean() > 0.5:
        return batches
    pool: NDArray[np.int64] = batches[held == held_out]
    return pool
