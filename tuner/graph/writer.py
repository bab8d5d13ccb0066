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

    def __init__(self, body: Graph, narrow: frozenset[str] = frozenset()) -> None:
        """`narrow` are the values that are stored in bfloat16. Only the body's inputs and its result count."""
        self.body, self._narrow = body, narrow
        self.arguments: dict[str, str] = {}
        """The graph's value behind each of the expression's inputs."""
        self._dims: dict[str, int | str] = {"i": "offsets"}
        self._inputs: dict[str, Any] = {}
        self._names: dict[tuple[str, str | None], str] = {}
        self.head_sizes: dict[str, int] = {}
        """For the values that are defined with one index for the head, and one for the place in it."""
        self._statements: list[str] = []
        for node in body.nodes:
            attribute(node, "express")(self, node)

    def operator(self, precision: str = "float32") -> Expression:
        """Raises pydantic's ValidationError for a group that is past an expression's limits."""
        fields: dict[str, Any] = {"dims": self._dims, "inputs": self._inputs, "compute": self._statements}
        if self.body.result in self._narrow:
            fields["outputs"] = [{"name": self._names[self.body.result, None], "dtype": "bfloat16"}]
        return Expression.model_validate({"kind": "expression", "precision": precision, **fields})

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
            self._inputs[name] = self._declaration(value, index_into)
            self.arguments[name] = value
        if size := self.head_sizes.get(value):
            subscripts = [f"({subscripts[0]}) // {size}", f"({subscripts[0]}) % {size}"]
        return _term(self._names[value, index_into], [*([row] if row else self.row(value)), *subscripts])

    def read_head(self, value: str, head: str, place: str, size: int, *, row: str = "", shift: int = 0) -> str:
        """An element of a value whose one axis holds heads of this size. `shift` is added to the place."""
        if shift:
            place += f" + {shift}" if shift > 0 else f" - {-shift}"
        if self.head_sizes.get(value) == size:
            return _term(self._names[value, None], [*([row] if row else self.row(value)), head, place])
        return self.read(value, [f"{head} * {size} + {place}"], row=row)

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
        return [*self.row(value), *self.axes(value)]

    def define(self, node: Node, term: str, indices: Sequence[str] | None = None) -> None:
        self._names[node.name, None] = self.let(indices or self.indices(node.name), term).partition("[")[0]

    def define_heads(self, node: Node, term: str, head: str, place: str) -> None:
        """The node's one axis, as two indices. In memory that is the same."""
        self.define(node, term, [*self.row(node.name), head, place])
        self.head_sizes[node.name] = int(self._dims[place])

    def row(self, value: str) -> list[str]:
        """The index of its rows, if it has any."""
        rows = self.type(value).rows
        return [_ROW_INDEX[rows]] if rows else []

    def _declaration(self, value: str, index_into: str | None) -> Any:
        dims, dtype = self.indices(value), "bfloat16" if value in self._narrow else self.type(value).dtype
        if index_into:
            return {"dims": dims, "index_into": index_into}
        return dims if dtype == "float32" else {"dims": dims, "dtype": dtype}


def number(value: float) -> str:
    if math.isnan(value):
        return "(inf - inf)"
    return f"({float(value)!r})" if value < 0 else repr(abs(float(value)))


def _term(name: str, subscripts: Sequence[str]) -> str:
    return f"{name}[{','.join(subscripts)}]" if subscripts else name
