"""Sample batches, on which everything that does not depend on the tokens' features is computed."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from tuner.graph.ir import TensorType
from tuner.graph.padding.conventions import InputConvention

LONGEST = 2048
"""The longest sample on which attention's squares are computed."""

# Padded length, and real lengths. No size is a multiple of another in all of them.
_SHORT = ((7, (7, 3, 1)), (5, (4, 2)), (6, (2, 6, 5, 1, 3)), (4, (1, 4)))
_MOST_FIXED_PAIRS = 1 << 26

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    lengths: Array
    width: int
    """The padded length."""
    feeds: Mapping[str, Array] = field(default_factory=dict)
    ids: Mapping[str, Array] = field(default_factory=dict)
    """As [batch, sequence], whichever way round the graph takes them."""
    computed: dict[str, Any] = field(default_factory=dict)

    @property
    def real(self) -> Array:
        found: Array = np.arange(self.width) < self.lengths[:, None]
        return found


class SampleBatches:
    """A few short, padded batches, and one as long as the model allows."""

    def __init__(self, convention: InputConvention, kinds: Mapping[str, TensorType]) -> None:
        self._convention, self._kinds = convention, kinds
        if (convention.batch_size or 1) * (convention.length or 1) ** 2 > _MOST_FIXED_PAIRS:
            raise InputError("the model was exported for one very large batch; export it with dynamic axes")
        self.short = [self._batch(width, lengths) for width, lengths in _SHORT]
        self.long = self._full(min(LONGEST, int((_MOST_FIXED_PAIRS / (convention.batch_size or 1)) ** 0.5)))

    @property
    def all(self) -> list[PaddedBatch]:
        return [*self.short, self.long]

    @property
    def is_open(self) -> bool:
        """Whether the model may take more tokens than the long sample has."""
        return not self._convention.length and self.long.width == LONGEST

    def limit(self, longest: int) -> None:
        if longest < self.long.width:
            self.long = self._full(longest)

    def each(self, function: Callable[[PaddedBatch], Result]) -> list[Result]:
        """The long batch comes last. If it alone fails, the model has a longest sequence, and that is found."""
        results = [function(batch) for batch in self.short]
        try:
            return [*results, function(self.long)]
        except ValueError:
            self.limit(self._longest_for(function, self.short[0].width, self.long.width))
        return [*results, function(self.long)]

    def farthest(self, function: Callable[[PaddedBatch], Result], most: int) -> Result:
        """On the longest sequence for which it does not fail, of up to `most` tokens in the whole batch."""
        length = most // (self._convention.batch_size or 1)
        if not self.is_open or length <= LONGEST:
            return function(self.long)
        try:
            return function(self._full(length))
        except ValueError:
            length = self._longest_for(function, LONGEST, length)
        return function(self._full(length))

    def _longest_for(self, function: Callable[[PaddedBatch], object], works: int, too_long: int) -> int:
        def fails(length: int) -> bool:
            try:
                function(self._full(length))
            except ValueError:
                return True
            return False

        return works + bisect.bisect_left(range(works + 1, too_long), True, key=fails)

    def _full(self, length: int) -> PaddedBatch:
        return self._batch(length, (length,))

    def _batch(self, width: int, pattern: Sequence[int]) -> PaddedBatch:
        convention = self._convention
        lengths = np.resize(pattern, convention.batch_size or len(pattern))
        if convention.length:
            scaled = np.maximum(lengths * convention.length // width, 1)
            lengths, width = np.where(lengths == 1, 1, scaled), convention.length
        if convention.never_padded:
            lengths = np.array([width])
        shape, random = (len(lengths), width), np.random.default_rng(width)
        # Large ids, and by turns those that the graph might treat in a way of their own.
        near = {0, 1, *(number + step for number in convention.special_ids for step in (-1, 0, 1))}
        special = sorted(near - {-1, convention.pad_id})
        ids = {name: random.integers(1 << 19, 1 << 20, shape) for name in convention.ids}
        for values in ids.values():
            values[:, 1::2] = np.resize(random.permutation(special), values[:, 1::2].shape)
        # Features are never read: only their shapes are.
        padded = {name: ids.get(name, np.zeros(shape)) for name in convention.tokens}
        feeds = {name: x.astype(self._kinds[name].dtype) for name, x in convention.feeds(padded, lengths).items()}
        return PaddedBatch(lengths, width, feeds, ids)
