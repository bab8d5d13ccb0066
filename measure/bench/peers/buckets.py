"""Segments of similar length, padded together, for the peers that rank each segment's rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from measure.bench.layouts import Piece
from ragtune.runtime.arrays import Array

_MOST_PADDING = 1.25


@dataclass(frozen=True)
class Bucket:
    segments: Array
    rows: Array
    """`[segments, longest]`. Padding repeats a segment's last row, so the first of the largest is never padding."""
    is_padding: Array

    def bias(self, features: int) -> Array:
        """What to add to the padded rows so that padding ranks last. `features` counts the axes after the rows."""
        bias = np.where(self.is_padding, np.float32(-np.inf), np.float32(0))
        return bias.reshape(*bias.shape, *[1] * features)


def buckets_of(piece: Piece, least: int, is_sorted: bool) -> list[Bucket]:
    """Each is at least `least` rows long. Unless they are sorted, there is one."""
    lengths, offsets = np.maximum(piece.lengths, least), piece.offsets
    classes = (np.log(lengths) / np.log(_MOST_PADDING)).astype(np.int64) * is_sorted
    buckets = []
    for each in np.unique(classes):
        segments = np.flatnonzero(classes == each)
        rows, ends = offsets[segments, None] + np.arange(lengths[segments].max()), offsets[segments + 1, None]
        buckets.append(Bucket(segments, np.minimum(rows, ends - 1).clip(0), rows >= ends))
    return buckets


def places_of(buckets: list[Bucket]) -> Array:
    """Where each segment is among the buckets' joined results."""
    return np.argsort(np.concatenate([bucket.segments for bucket in buckets]))
