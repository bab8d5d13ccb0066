"""Rotary positions, recognised by which features meet: `x * cos + (x's pairs swapped, with signs) * sin`.

As it is exported, the swapped copy would be a second product with the same weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tuner.graph.padding.rows import RowBuilder


class _Term(NamedTuple):
    """A value times a table that all of its heads share."""

    x: str
    table: str


def as_rotation(out: RowBuilder, first: str, second: str) -> str | None:
    """The sum of these two values, if that is a rotation."""
    for straight, crossed in ((first, second), (second, first)):
        for (x, cos), (other, sin) in itertools.product(_terms(out, straight), _terms(out, crossed)):
            own, swapped, size = out.selection(x), out.selection(other), out.width(cos)
            if own.source != swapped.source or out.width(x) != out.width(other) or out.width(sin) != size or size % 2:
                continue
            heads, signs = own.columns.reshape(-1, size), (own.signs * swapped.signs).reshape(-1, size)
            for interleaved, partners in ((False, np.roll(np.arange(size), size // 2)), (True, np.arange(size) ^ 1)):
                if np.array_equal(heads[:, partners].ravel(), swapped.columns) and (signs == signs[0]).all():
                    tables = out.flat(cos), out.signed(sin, signs[0])
                    return out.add("rotary", out.flat(x), *tables, heads=len(heads), interleaved=interleaved)
    return None


def _terms(out: RowBuilder, name: str) -> Iterator[_Term]:
    node = out.nodes.get(out.unshaped(name))
    if node is None or node.op != "multiply":
        return
    kind = out.tensor_type(node.name)
    for x, factor in (node.inputs, node.inputs[::-1]):
        table, own = out.selection(factor), out.tensor_type(factor)
        if out.tensor_type(x) != kind or out.tensor_type(table.source).rows != kind.rows or (table.signs < 0).any():
            continue
        columns, size = np.broadcast_to(table.columns.reshape(own.sizes), kind.sizes), out.width(table.source)
        if columns.size % size == 0 and (columns.reshape(-1, size) == np.arange(size)).all():
            yield _Term(x, table.source)
