"""An operator's products, and the sizes that bound the blocks which a space offers for them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import Contraction, SoftmaxContraction, Stage


class Products:
    """Each size is the largest that any of them has: infinite if a call gives it, and 0 if none has it."""

    def __init__(self, stages: Sequence[Stage], symbols: Symbols) -> None:
        def largest(indices: Iterable[str]) -> float:
            return max((symbols.dims[index].size or math.inf for index in indices), default=0)

        self.plain = plain = [stage for stage in stages if isinstance(stage, Contraction)]
        self.softmaxes = softmaxes = [stage for stage in stages if isinstance(stage, SoftmaxContraction)]
        self.rows = largest([each.rows.index for each in plain] + [each.queries.index for each in softmaxes])
        self.columns = largest([each.columns.index for each in plain] + [each.keys.index for each in softmaxes])
        self.depth = largest(each.rows.depth for each in plain)
        self.head = largest(each.keys.depth for each in softmaxes)
        self.values = largest(each.values.index for each in softmaxes)
