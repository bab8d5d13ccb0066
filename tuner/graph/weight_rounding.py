"""Rounding a product's weights to int8, onto the very grid that a kernel packs them in.

Packing finds the same integers again, so they can be better than the nearest. Inputs' channels are correlated, and what
rounding takes from one weight can be given to those after it: GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2023).
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ragtune.runtime.arrays import Array

Grid = Literal["bytes", "short sums"]
"""What a row's scale is set by: its largest weight, or the largest sum of four that a CPU adds in 16 bits."""

_LARGEST: dict[Grid, int] = {"bytes": 127, "short sums": 124}
_BLOCK = 32
_SMALLEST_SCALE = np.finfo(np.float32).tiny
_MOST_CHANNELS = 4096
"""Of more, the samples tell too little about each pair."""


@dataclass(frozen=True)
class RoundedWeight:
    integers: Array = field(repr=False)
    scales: Array = field(repr=False)
    """One for each row."""


def feedback_from(centred: Array, sizes: Array) -> Array | None:
    """Element [j, k] is the share of channel j's rounding error that goes to the later channel k.

    `sizes` are the channels' deviations. The fewer the samples, the less their correlations are trusted.
    """
    samples, channels = centred.shape
    if channels > _MOST_CHANNELS:
        return None
    standard = centred / sizes
    covariance = standard.T @ standard / samples
    covariance[np.diag_indices(channels)] += 0.05 + 0.1 * channels / samples
    upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1] * sizes[:, None]
    feedback: Array = upper / upper.diagonal()
    return feedback


def round_weight(weight: Array, grid: Grid = "bytes", feedback: Array | None = None) -> RoundedWeight:
    if feedback is None and grid == "bytes":
        values = weight.astype(np.float32, copy=False)
        steps = np.maximum(np.abs(values).max(1) / _LARGEST[grid], _SMALLEST_SCALE)
        return RoundedWeight(np.rint(values / steps[:, None]).astype(np.int8), steps)
    rows, channels = weight.shape
    largest, groups = _LARGEST[grid], _groups(channels, grid)
    padded = np.zeros((groups.size, rows), np.float32)
    padded[:channels] = weight.T
    scales, pinned = _extremes(padded, groups, largest)
    wanted = padded[:channels] / scales
    group_of = np.argsort(groups.ravel()) // groups.shape[1]
    above, below = np.zeros((2, len(groups), rows), np.float32)
    integers, errors = np.empty_like(wanted), np.zeros_like(wanted)
    for start in range(0, channels, _BLOCK):
        block = slice(start, start + _BLOCK)
        adjusted = wanted[block] + (0 if feedback is None else feedback[:start, block].T @ errors[:start])
        for at, value in enumerate(adjusted, start):
            if feedback is not None:
                value += feedback[start:at, at] @ errors[start:at]
            group = group_of[at]
            nearest = np.rint(value).clip(-largest - below[group], largest - above[group])
            integers[at] = np.where(np.isnan(pinned[at]), nearest, pinned[at])
            errors[at] = wanted[at] - integers[at]
            above[group] += np.maximum(integers[at], 0)
            below[group] += np.minimum(integers[at], 0)
    return RoundedWeight(integers.T.astype(np.int8, order="C"), scales)


def _groups(channels: int, grid: Grid) -> Array:
    """Rows of channels whose weights of one sign may add up to the largest value. Some may be past the end."""
    if grid == "bytes":
        return np.arange(channels)[:, None]
    return np.arange(channels + -channels % 8).reshape(-1, 2, 2, 2).swapaxes(1, 2).reshape(-1, 4)


def _extremes(columns: Array, groups: Array, largest: int) -> tuple[Array, Array]:
    """Each column's scale, and the integers of the group that sets it, which just reach `largest`. Others are NaN."""
    grouped, every = columns[groups], np.arange(columns.shape[1])
    sums = np.concatenate([grouped.clip(min=0).sum(1), (-grouped).clip(min=0).sum(1)])
    extreme = sums.argmax(0)
    scales = np.maximum(sums[extreme, every] / largest, _SMALLEST_SCALE)
    signs, members = np.where(extreme < len(groups), 1, -1), groups[extreme % len(groups)].T
    steps = np.rint(columns[members, every] / scales) * signs
    missing = largest - steps.clip(min=0).sum(0)
    steps[steps.argmax(0), every] += np.where(steps.any(0), missing, 0)
    pinned = np.full_like(columns, np.nan)
    pinned[members, every] = steps.clip(min=-largest) * signs
    return scales, pinned
