"""What a value of a padded graph can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ragtune.runtime.arrays import Array
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import PaddedLayout

HIDDEN = -1000.0
"""A score this low has no weight after a softmax. Exports use -10000 or less."""

MIXES = "it mixes different positions or different sequences, so padding would change its result"
NOT_FOR_SCORES = "attention's scores can only be scaled, masked and biased, and go through a softmax to values"
DEPENDS_ON_FEATURES = "its settings depend on the tokens' features"


class Unpackable(Exception):
    """The node at hand cannot be computed over packed tokens. The message says why."""


@dataclass(frozen=True, eq=False)
class Known:
    """It does not depend on the tokens' features, so it can be computed for any sample batch."""

    on: Callable[[PaddedBatch], Array]
    is_constant: bool = False
    reads_ids: bool = False

    @staticmethod
    def of(values: ArrayLike) -> Known:
        array = np.asarray(values)
        return Known(lambda batch: array, is_constant=True)

    def then(self, function: Callable[[Array], Array]) -> Known:
        return Known(lambda batch: function(self.on(batch)), self.is_constant, self.reads_ids)


@dataclass(frozen=True, eq=False)
class Packed:
    layout: PaddedLayout
    name: str
    """In the packed graph: [T, width] if the layout has a sequence axis, and [B, width] if not."""
    fill: float | None = None
    """What the padded graph has at every padded position, where that is one number."""


@dataclass(frozen=True, eq=False)
class Scores:
    """Attention's scores: scale × queries · keys + added. The layout's features are the heads."""

    layout: PaddedLayout
    queries: str
    keys: str
    scale: float = 1.0
    added: Callable[[PaddedBatch], Array] = lambda batch: np.zeros((1, 1, 1, 1), np.float32)
    """As [batch, query, key, head]."""


@dataclass(frozen=True, eq=False)
class ByDistance:
    """A mask and a bias that depend on the query's position less the key's."""

    reach: tuple[int | None, int | None] = (None, None)
    """How many keys a query sees before its own, and after it. None is all of them."""
    bias: Array | None = None
    """[heads or 1, 2n - 1]. Greater distances take the end values, and `slopes` more for each further step."""
    slopes: Array | None = None
    longest: int | None = None
    """The length past which the samples do not tell what the bias is."""


@dataclass(frozen=True, eq=False)
class Probabilities:
    """Scores after a softmax over the keys that gives padding no weight."""

    layout: PaddedLayout
    scores: Scores
    by_distance: ByDistance


FeatureValue = Packed | Scores | Probabilities
PaddedValue = Known | FeatureValue


def tokens(value: PaddedValue | None) -> Packed:
    if isinstance(value, Packed):
        return value
    raise Unpackable(NOT_FOR_SCORES if isinstance(value, FeatureValue) else DEPENDS_ON_FEATURES)


def placeholder(shape: tuple[int, ...]) -> Array:
    """An array of which only the shape is read. It takes no memory."""
    return np.broadcast_to(np.float32(0), shape)
