"""A workload's lengths as a distribution: its bars, and how far it lies from another's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ragtune import Workload, sampling
from ragtune.summary import summarise

_BARS = 48
_SHIFT = 0.1
"""The least distance that counts as drift."""
_CHANCE = 1.63
"""Over the root of a sample's size, the distance that chance exceeds once in a hundred (Kolmogorov and Smirnov)."""
_RATIO = 1.25
"""A mean length that moves by this much has drifted too: a longer tail costs time, and moves few lengths."""
_BATCH_RATIO = 1.5


@dataclass(frozen=True)
class LengthDistribution:
    """Those of one offsets argument."""

    values: NDArray[np.int64]
    shares: NDArray[np.float64]
    count: int | None
    """None for a parametric distribution."""

    @classmethod
    def by_argument(cls, workload: Workload) -> dict[str, Self]:
        rows, counts = sampling.counted_rows(workload.shapes)
        count = None if workload.shapes.distribution else int(counts.sum())
        found = {}
        for column, name in enumerate(sorted(workload.operator.offsets_arguments)):
            values, places = np.unique(rows[:, column], return_inverse=True)
            found[name] = cls(values, np.bincount(places, counts) / counts.sum(), count)
        return {name: found[name] for name in workload.operator.offsets_arguments}

    @property
    def mean(self) -> float:
        return float(self.values @ self.shares)

    @property
    def variance(self) -> float:
        return float((self.values - self.mean) ** 2 @ self.shares)

    def quantile(self, share: float) -> int:
        return int(self.values[np.searchsorted(np.cumsum(self.shares)[:-1], share - 1e-12)])

    def share_up_to(self, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        below: NDArray[np.float64] = np.concatenate([[0], np.cumsum(self.shares)])
        return below[np.searchsorted(self.values, lengths, side="right")]

    def figures(self) -> dict[str, Any]:
        ends = {"min": int(self.values[0]), "max": int(self.values[-1])}
        return {"count": self.count, "mean": self.mean, "median": self.quantile(0.5), "p95": self.quantile(0.95)} | ends

    def bars(self) -> dict[str, Any]:
        start = int(self.values[0])
        width = math.ceil((int(self.values[-1]) - start + 1) / _BARS)
        return {
            "start": start,
            "width": width,
            "shares": np.bincount((self.values - start) // width, self.shares).tolist(),
        }


def describe(workload: Workload) -> dict[str, Any]:
    arguments = LengthDistribution.by_argument(workload).items()
    return {
        "arguments": [{"name": name, **lengths.figures(), **lengths.bars()} for name, lengths in arguments],
        "batch_sizes": {str(size): weight for size, weight in workload.batch_sizes().items()},
        "padding_waste": summarise(workload.shapes)["padding_waste"],
    }


def compare(tuned: Workload, seen: Workload) -> dict[str, Any]:
    """`distance` is the largest gap between the two cumulative distributions: 0 if alike, 1 if wholly apart."""
    before, after = LengthDistribution.by_argument(tuned), LengthDistribution.by_argument(seen)
    arguments = {name: _compare_lengths(before[name], after[name]) for name in before}
    old, new = (_typical_batch_size(workload) for workload in (tuned, seen))
    batch_size = {"tuned": old, "seen": new, "drifted": max(old / new, new / old) >= _BATCH_RATIO}
    return {
        "drifted": any(part["drifted"] for part in (*arguments.values(), batch_size)),
        "distance": max(part["distance"] for part in arguments.values()),
        "lengths": arguments,
        "batch_size": batch_size,
    }


def _compare_lengths(tuned: LengthDistribution, seen: LengthDistribution) -> dict[str, Any]:
    points = np.union1d(tuned.values, seen.values)
    distance = min(float(np.abs(tuned.share_up_to(points) - seen.share_up_to(points)).max()), 1.0)
    chance = _CHANCE / math.sqrt(seen.count or math.inf)
    low, high = sorted((tuned.mean, seen.mean))
    error = math.sqrt(max(tuned.variance, seen.variance) / (seen.count or math.inf))
    drifted = distance > max(_SHIFT, chance) or (high > low * _RATIO and high - low > 3 * error)
    return {"tuned": tuned.figures(), "seen": seen.figures(), "distance": distance, "drifted": drifted}


def _typical_batch_size(workload: Workload) -> float:
    return round(math.exp(sum(weight * math.log(size) for size, weight in workload.batch_sizes().items())), 2)
