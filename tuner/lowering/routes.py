"""How many rows each key of a route has, for those who count a kernel's work from lengths alone."""

from __future__ import annotations

import numpy as np

from tuner.lowering.definitions import Route, Symbols
from tuner.ops.samples import Lengths


def route_lengths(symbols: Symbols, route: Route, lengths: Lengths) -> Lengths:
    """As a batch whose segments are the keys that have rows, if tokens pick them evenly. Each sees all the tokens."""
    dims, keys = symbols.dims, symbols.dims[route.group].size or 1
    count = int(lengths[str(dims[route.token].offsets)].sum()) * ((route.slot and dims[route.slot].size) or 1)
    rows = np.random.default_rng(0).multinomial(count, np.full(keys, 1 / keys))
    rows = rows[rows > 0] if count else rows[:1]
    return {name: np.full(len(rows), each.sum()) for name, each in lengths.items()} | {route.row: rows}
