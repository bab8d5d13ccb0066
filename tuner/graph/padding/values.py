"""What a value of a padded graph can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ragtune.runtime.arrays import Array
from tuner.graph.padding.batches import Batch
from tuner.graph.padding.layout import Layout

HIDDEN = -1000.0
"""A score this low has no weight after a softmax. Exports use -10000 or less."""


class Unpackable(Exception):
    """The node at hand cannot be computed over packed tokens. The message says why."""


@dataclass(frozen=True, eq=False)
class Known:
    """It does not depend on the tokens' features, so it can be computed for any trial batch."""

    on: Callable[[Batch], Array]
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
    layout: Layout
    name: str
    """In the packed graph: [T, width] if the layout has a sequence axis, and [B, width] if not."""
    fill: float | None = None
    """What the padded graph has at every padded position, where that is one number."""


@dataclass(frozen=True, eq=False)
class Pairs:
    """Attention's scores: scale × queries · keys + added. The layout's features are the heads."""

    layout: Layout
    queries: str
    keys: str
    scale: float = 1.0
    added: Callable[[Batch], Array] = lambda batch: np.zeros((1, 1, 1, 1), np.float32)
    """As [batch, query, key, head]."""


@dataclass(frozen=True, eq=False)
class Weights:
    """Scores after a softmax over the keys that gives padding no weight."""

    layout: Layout
    scores: Pairs
    causal: bool
    bias: Array | None


Laid = Packed | Pairs | Weights
Value = Known | Laid
