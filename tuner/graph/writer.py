"""A fused group as an `expression` operator, which the service tunes like any other.

Names come from sizes and order alone, so groups that differ only in their weights are one operator.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ragtune.operators import Expression
from tuner.graph.ir import SEGMENTS, TOKENS, Graph, Node, TensorType
from tuner.graph.registry import attribute

_ROW_INDEX = {TOKENS: "i", SEGMENTS: "b"}
_AXIS_LETTERS = "nmlpqr"


class ExpressionWriter:
    """What an operator's `express` writes to. Subscripts here are those of the fixed axes."""

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.arguments: dict[str, str] = {}
        """The graph's value behind each of the expression's inputs."""
        self._dims: dict[str, int | str] = {"i": "offsets"}
        self._inputs: dict[str, Any] = {}
        self._names: dict[tuple[str, str | None], str] = {}
        self._statements: list[str] = []
        for node in body.nodes:
            attribute(node, "express")(self, node)

    def operator(self, precision: str = "float32") -> Expression:
        """Raises pydantic's ValidationError for a group that is past an expression's limits."""
        fields = {"dims": self._dims, "inputs": self._inputs, "compute": self._statements, "precision": precision}
        return Expression.model_validate({"kind": "expression", **fields})

    def type(self, value: str) -> TensorType:
        return self.body.tensor_type(value)

    def index(self, letter: str, size: int | None = None) -> str:
        """An index of this size, or else a second one over the tokens."""
        name = f"{letter}{size or ''}"
        self._dims[name] = size or "offsets"
        return name

    def axes(self, value: str) -> list[str]:
        sizes = self.type(value).sizes
        return [self.index(_AXIS_LETTERS[len(sizes) - 1 - at], size) for at, size in enumerate(sizes)]

    def read(self, value: str, subscripts: Sequence[str] = (), *, row: str = "", index_into: str | None = None) -> str:
        if value in self.body.parameters:
            return number(self.body.parameters[value].item())
        if (value, index_into) not in self._names:
            name = self._names[value, index_into] = f"a{len(self._inputs):02}"
            dims = [*self._row(value), *self.axes(value)]
            self._inputs[name] = {"dims": dims, "index_into": index_into} if index_into else dims
            self.arguments[name] = value
        return _term(self._names[value, index_into], [*([row] if row else self._row(value)), *subscripts])

    def broadcast(self, value: str, axes: Sequence[str]) -> str:
        sizes = self.type(value).sizes
        own = axes[len(axes) - len(sizes) :]
        return self.read(value, [axis if self._dims[axis] == n else "0" for axis, n in zip(own, sizes, strict=True)])

    def let(self, indices: Sequence[str], term: str) -> str:
        """An intermediate, and the term that reads it with the same indices."""
        target = _term(f"t{len(self._statements)}", indices)
        self._statements.append(f"{target} = {term}")
        return target

    def indices(self, value: str) -> list[str]:
        return [*self._row(value), *self.axes(value)]

    def define(self, node: Node, term: str, indices: Sequence[str] | None = None) -> None:
        self._names[node.name, None] = self.let(indices or self.indices(node.name), term).partition("[")[0]

    def _row(self, value: str) -> list[str]:
        rows = self.type(value).rows
        return [_ROW_INDEX[rows]] if rows else []


def number(value: float) -> str:
    if math.isnan(value):
        return "(inf - inf)"
    return f"({float(value)!r})" if value < 0 else repr(abs(float(value)))


def _term(name: str, subscripts: Sequence[str]) -> str:
    return f"{name}[{','.join(subscripts)}]" if subscripts else name
