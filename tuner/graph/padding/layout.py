"""Where a packed tensor's rows and features lie in a padded one.

Each padded axis is a product of factors, outermost first. The queries of 12 heads, as [batch × 12, sequence, 32], are

    ((BATCH, Run(12, stride=32)), (SEQUENCE,), (Run(32, stride=1),))

so reshaping, transposing and slicing change the layout only. An axis of size 1 has no factors.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.padding.batches import PaddedBatch


class Ragged(enum.Enum):
    BATCH = "batch"
    SEQUENCE = "sequence"
    KEYS = "keys"
    """The second sequence axis of attention's scores."""


BATCH, SEQUENCE, KEYS = Ragged


@dataclass(frozen=True)
class Run:
    """Features that are evenly spaced in a packed row."""

    size: int
    stride: int = 1


Factor = Ragged | Run
Axis = tuple[Factor, ...]


def size_of(factor: Factor, batch: PaddedBatch) -> int:
    if isinstance(factor, Run):
        return factor.size
    return len(batch.lengths) if factor is BATCH else batch.width


def features(axis: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in axis if isinstance(factor, Run))


def is_fixed(axis: Axis) -> bool:
    return all(isinstance(factor, Run) for factor in axis)


def fixed_axis(size: int) -> Axis:
    return (Run(size),) if size > 1 else ()


def outline(axis: Axis) -> Axis:
    """The axis without its strides, and with neighbouring runs as one. Axes with the same outline line up."""
    groups = itertools.groupby(axis, lambda factor: isinstance(factor, Run))
    return tuple(each for fixed, group in groups for each in (fixed_axis(features(group)) if fixed else group))


@dataclass(frozen=True)
class PaddedLayout:
    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    def dense(axes: Iterable[Axis]) -> PaddedLayout:
        """The layout whose packed row holds just the features of these axes, in their order."""
        stride, placed = 1, []
        for axis in reversed([outline(axis) for axis in axes]):
            factors = []
            for factor in reversed(axis):
                factors.append(Run(factor.size, stride) if isinstance(factor, Run) else factor)
                stride *= features([factor])
            placed.append(tuple(reversed(factors)))
        return PaddedLayout(tuple(reversed(placed)))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def runs(self) -> list[Run]:
        return [factor for factor in self.factors if isinstance(factor, Run)]

    @property
    def width(self) -> int:
        return features(self.factors)

    @property
    def is_contiguous(self) -> bool:
        """Whether the features follow each other in the packed row."""
        return bool((np.diff(self.columns()) == 1).all())

    def __contains__(self, factor: Ragged) -> bool:
        return factor in self.factors

    def shape(self, batch: PaddedBatch) -> tuple[int, ...]:
        return tuple(math.prod(size_of(factor, batch) for factor in axis) for axis in self.axes)

    def columns(self) -> Array:
        """Each feature's place in the packed row, in the order of the axes."""
        places = np.array([self.offset])
        for run in self.runs:
            places = np.add.outer(places, np.arange(run.size) * run.stride).ravel()
        return places

    def with_axes(self, axes: Iterable[Axis]) -> PaddedLayout:
        return replace(self, axes=tuple(axes))

    def with_axis(self, place: int, axis: Axis) -> PaddedLayout:
        return self.with_axes((*self.axes[:place], axis, *self.axes[place + 1 :]))

    def permuted(self, order: Iterable[int]) -> PaddedLayout:
        return self.with_axes(self.axes[place] for place in order)

    def ranked(self, rank: int) -> PaddedLayout:
        return self.with_axes(((),) * (rank - self.rank) + self.axes)

    def renamed(self, names: dict[Factor, Factor]) -> PaddedLayout:
        return self.with_axes(tuple(names.get(factor, factor) for factor in axis) for axis in self.axes)

    def reshaped(self, shapes: Sequence[Sequence[int]], batches: Sequence[PaddedBatch]) -> PaddedLayout | None:
        """The same elements with each batch's new shape, or None if that would cut a ragged factor, or a gap."""
        waiting, axes = _merged(self.factors), []
        if len({len(shape) for shape in shapes}) > 1:
            return None
        for left in np.array(shapes, np.int64).T:
            axis = []
            while (left != 1).any():
                if not waiting or not left.all():
                    return None
                factor = waiting.pop(0)
                sizes = np.array([size_of(factor, batch) for batch in batches])
                if (left % sizes).any():
                    if not isinstance(factor, Run) or (left != left[0]).any() or factor.size % left[0]:
                        return None
                    inner = factor.size // int(left[0])
                    waiting.insert(0, Run(inner, factor.stride))
                    factor, sizes = Run(int(left[0]), factor.stride * inner), left
                axis.append(factor)
                left = left // sizes
            axes.append(tuple(axis))
        return None if waiting else self.with_axes(axes)

    def arrange(self, array: Array, batch: PaddedBatch) -> Array:
        """An array that broadcasts to this layout, as [batch, sequence, keys, features]. Axes of size 1 stay so."""
        ones = (1,) * (self.rank - array.ndim)
        if any(own not in (1, size) for own, size in zip(ones + array.shape, self.shape(batch), strict=True)):
            raise ValueError(f"the shapes {list(array.shape)} and {list(self.shape(batch))} do not fit")
        # What was only broadcast need not be looked at twice.
        array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        pairs = zip(self.axes, ones + array.shape, strict=True)
        factors = [*self.factors, *(each for each in Ragged if each not in self)]
        sizes = [size_of(factor, batch) if own > 1 else 1 for axis, own in pairs for factor in axis]
        order = [*map(factors.index, Ragged), *(at for at, each in enumerate(factors) if isinstance(each, Run))]
        array = np.reshape(array, sizes + [1] * (len(factors) - len(sizes))).transpose(order)
        if math.prod(array.shape[3:]) > 1:
            array = np.broadcast_to(array, (*array.shape[:3], *(run.size for run in self.runs)))
        return array.reshape(*array.shape[:3], -1)


def _merged(factors: Iterable[Factor]) -> list[Factor]:
    merged: list[Factor] = []
    for factor in factors:
        last = merged[-1] if merged else None
        if isinstance(factor, Run) and isinstance(last, Run) and last.stride == factor.size * factor.stride:
            merged[-1] = Run(last.size * factor.size, factor.stride)
        else:
            merged.append(factor)
    return merged
