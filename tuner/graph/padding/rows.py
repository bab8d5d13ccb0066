"""Writing the packed graph: rows of features, picked, spread and reshaped with the cheapest operators that do it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS
from tuner.graph.padding.layout import PaddedLayout, Run
from tuner.graph.padding.values import Unpackable

_WIDEST_SELECTION = 1 << 24


class Selection(NamedTuple):
    """A row, as features of another value's."""

    source: str
    columns: Array
    signs: Array


class RowBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._picked: dict[tuple[str, bytes], str] = {}
        self._copies: dict[str, tuple[str, Array]] = {}
        """What each pick was taken from, and its columns there, however it came to be computed."""
        self._signed: dict[tuple[str, bytes], str] = {}

    def width(self, name: str) -> int:
        return math.prod(self.tensor_type(name).sizes)

    def unshaped(self, name: str) -> str:
        node = self.nodes.get(name)
        return node.inputs[0] if node and node.op == "reshape" else name

    def shaped(self, name: str, sizes: Sequence[int]) -> str:
        source = self.unshaped(name)
        if self.tensor_type(source).sizes == tuple(sizes):
            return source
        return self.add("reshape", source, sizes=tuple(sizes))

    def flat(self, name: str) -> str:
        return self.shaped(name, [self.width(name)])

    def as_rows(self, name: str, width: int) -> str:
        """A flat value with `width` features on its last axis, for an operator that works on that axis."""
        outer = self.width(name) // width
        return self.shaped(name, [outer, width] if outer > 1 else [width])

    def spread(self, name: str, rows: str, width: int) -> str:
        """A constant, or a row for each sequence, repeated until it is [rows, width]."""
        if self.tensor_type(name).rows != rows:
            if rows == TOKENS:
                zeros = self.add("sinusoid", self.constant(np.zeros(1)), function="sin")
            else:
                zeros = self.add("multiply", self.add("lengths"), self.constant(0.0))
            name = self.add("add", name, zeros)
        if self.tensor_type(name).sizes != (width,):
            name = self.add("add", name, self.constant(np.zeros(width)))
        return name

    def repeated(self, name: str, sizes: Sequence[tuple[int, int]]) -> str:
        """A flat value, broadcast. Each of its axes has a size now, and a size to come."""
        own, wanted = [size for size, _ in sizes], [size for _, size in sizes]
        if own == wanted:
            return name
        result = self.add("add", self.shaped(name, own), self.constant(np.zeros(wanted)))
        self._copies[result] = name, np.broadcast_to(np.arange(self.width(name)).reshape(own), wanted).ravel()
        return self.flat(result)

    def signed(self, name: str, signs: Array) -> str:
        if (key := (name, signs.tobytes())) not in self._signed:
            self._signed[key] = self.add("multiply", self.flat(name), self.constant(signs.astype(np.float32)))
        return self._signed[key]

    def selection(self, name: str) -> Selection:
        """Where the value's features come from, back through whatever only moves or negates them."""
        node = self.nodes.get(name)
        if name in self._copies:
            source, columns = self._copies[name]
            inner = self.selection(source)
            return Selection(inner.source, inner.columns[columns], inner.signs[columns])
        if node and node.op in ("reshape", "negative"):
            inner = self.selection(node.inputs[0])
            return inner._replace(signs=-inner.signs) if node.op == "negative" else inner
        if node and node.op == "concatenate" and node.attrs["axis"] == -1:
            parts = [self.selection(each) for each in self.nodes[node.inputs[0]].inputs]
            if len({part.source for part in parts}) == 1:
                outer = math.prod(self.tensor_type(name).sizes[:-1])
                columns = np.hstack([part.columns.reshape(outer, -1) for part in parts])
                signs = np.hstack([part.signs.reshape(outer, -1) for part in parts])
                return Selection(parts[0].source, columns.ravel(), signs.ravel())
        return Selection(name, np.arange(self.width(name)), np.ones(self.width(name), np.int64))

    def view(self, name: str, layout: PaddedLayout) -> str:
        """The features that the layout sees, in its order."""
        return self.pick(name, layout.columns(), layout.runs)

    def pick(self, name: str, columns: Array, runs: Sequence[Run] = ()) -> str:
        if np.array_equal(columns, np.arange(self.width(name))):
            return name
        if (key := (name, columns.tobytes())) not in self._picked:
            if (np.diff(columns) == 1).all():
                runs = [Run(len(columns))]
            self._picked[key] = (
                self._narrower_linear(name, columns)
                or self._strided(name, int(columns[0]), runs)
                or self._selected(name, columns)
            )
            if (copy := self.unshaped(self._picked[key])) != self.unshaped(name):
                self._copies[copy] = name, columns
        return self._picked[key]

    def _narrower_linear(self, name: str, columns: Array) -> str | None:
        """Part of a projection is a projection, so fused queries, keys and values become three with no copy."""
        node, bias = self.linear_behind(name)
        if node is None:
            return None
        origin, self.origin = self.origin, node.origin
        x, weight = node.inputs
        part = self.add("linear", x, self.constant(self.parameters[weight][columns], weight))
        if bias is not None:
            part = self.add("add", part, self.constant(np.broadcast_to(bias, self.width(name))[columns]))
        self.origin = origin
        return part

    def _strided(self, name: str, offset: int, runs: Sequence[Run]) -> str | None:
        """A reshape, slices and a transpose, where each stride divides the next larger one."""
        order = sorted(range(len(runs)), key=lambda place: -runs[place].stride)
        strides = [self.width(name), *(runs[place].stride for place in order), 1]
        if not runs or min(strides) < 1 or (np.array(strides[:-1]) % strides[1:]).any():
            return None
        sizes = (np.array(strides[:-1]) // strides[1:]).tolist()
        starts, counts = np.array(np.unravel_index(offset, sizes)).tolist(), [*(runs[at].size for at in order), 1]
        if any(start + count > size for start, count, size in zip(starts, counts, sizes, strict=True)):
            return None
        sizes = sizes[:-1] if sizes[-1] == 1 else sizes
        name = self.shaped(name, sizes)
        for axis, size in enumerate(sizes):
            if counts[axis] < size:
                name = self.add("slice", name, axis=axis + 1, start=starts[axis], stop=starts[axis] + counts[axis])
        if order != sorted(order):
            back = [*np.argsort(order).tolist(), len(order)][: len(sizes)]
            name = self.add("transpose", name, order=(0, *(axis + 1 for axis in back)))
        return self.flat(name)

    def _selected(self, name: str, columns: Array) -> str:
        """Any other choice is a product with zeros and ones."""
        width = self.width(name)
        if width == 1:
            return self.spread(name, self.tensor_type(name).rows or TOKENS, len(columns))
        if width * len(columns) > _WIDEST_SELECTION:
            raise Unpackable(f"it picks {len(columns)} of {width} features in an order that is too costly to copy")
        return self.add("linear", name, self.constant((columns[:, None] == np.arange(width)).astype(np.float32)))
