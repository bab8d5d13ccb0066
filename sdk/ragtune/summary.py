"""What lengths come to: their range, and what padding them would waste."""

from __future__ import annotations

import numpy as np

from ragtune import sampling
from ragtune.shapes import Shapes


def summarise(shapes: Shapes) -> dict[str, float | None]:
    """Of canonical shapes, by their first offsets argument. A parametric distribution has no `count`.

    `padding_waste` is the share of rows that are padding when each batch is padded to its longest sequence.
    """
    rows, counts = sampling.counted_rows(shapes)
    lengths = rows[:, 0]
    share = np.cumsum(counts) / counts.sum()
    mean = float(lengths @ counts / counts.sum())
    if shapes.batches:
        by_size = shapes.tabulated.batches.items()
        padded = sum(size * int(batches[..., 0].max(axis=1).sum()) for size, batches in by_size) / counts.sum()
    else:
        # The longest of n draws is at most x with probability F(x) ** n.
        rows_by_size = {size: size * weight for size, weight in sampling.batch_weights(shapes).items()}
        longest = [lengths @ np.diff(share**size, prepend=0) for size in rows_by_size]
        padded = np.average(longest, weights=list(rows_by_size.values()))
    return {
        "count": None if shapes.distribution else int(counts.sum()),
        "min": int(lengths[0]),
        "mean": mean,
        "median": int(lengths[np.searchsorted(share, 0.5)]),
        "max": int(lengths[-1]),
        "padding_waste": max(0.0, float(1 - mean / padded)) if padded else 0.0,
    }
