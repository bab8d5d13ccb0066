"""Finding weights that are stored as small integers, with one scale for each group of steps along a sum."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner.lowering.algebra import factors_of, join, rewrite
from tuner.lowering.definitions import Symbols
from tuner.lowering.products import is_weights
from tuner.lowering.stages import Contraction
from tuner.ops.ir import Apply, Expr, Index, Number, Read, free_indices

STEPS = 8
"""A group is a multiple of this many steps, which fill a word as int4."""
_LARGEST_GROUP = 256


@dataclass(frozen=True)
class Quantised:
    """The columns are `integers * scale`, and the scale changes only from one group to the next."""

    integers: Read
    bits: int
    scale: Expr
    group: int


def quantised_columns(symbols: Symbols, stage: Contraction) -> Quantised | None:
    depth, factors = stage.columns.depth, factors_of(stage.columns.term)
    if stage.condition or not is_weights(symbols, stage.columns):
        return None
    stored = [each for each in factors if isinstance(each, Read) and symbols.tensors[each.tensor].dtype == "int8"]
    if not stored:
        return None
    factors.remove(stored[0])
    scale, lengths = join("*", factors or [Number(1.0)]), [symbols.dims[depth].size or 1]

    def hide_groups(node: Expr) -> Expr:
        match node:
            case Apply(op="//", args=(Index(name=name), Number(value=int() as length))) if name == depth:
                lengths.append(length)
                return Number(0)
        return node

    if depth in free_indices(rewrite(scale, hide_groups)):
        return None
    group = max((size for size in range(STEPS, _LARGEST_GROUP + 1, STEPS) if math.gcd(*lengths) % size == 0), default=0)
    return Quantised(stored[0], symbols.tensors[stored[0].tensor].bits or 8, scale, group) if group else None
