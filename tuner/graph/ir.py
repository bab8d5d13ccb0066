"""The graph IR. Every node gives one value, a tensor or a tuple, and is known by that value's name."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array

TOKENS = "T"
"""The ragged dimension: the tokens of all sequences, packed. It can only be a tensor's first."""
SEGMENTS = "B"
"""One row for each sequence. Any other name in a shape is a padded dimension, which padding removal takes away."""

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str = "float32"

    @property
    def rows(self) -> str | None:
        """TOKENS, SEGMENTS, or None for a tensor that is the same in every batch."""
        return self.shape[0] if self.shape and isinstance(self.shape[0], str) else None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The fixed part of the shape."""
        return tuple(size for size in self.shape if isinstance(size, int))

    def with_sizes(self, sizes: Sequence[int]) -> TensorType:
        return TensorType((self.rows, *sizes) if self.rows else tuple(sizes), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TupleType:
    fields: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.fields))})"


Type = TensorType | TupleType


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    """What the user's model calls this node, for messages and drawings."""

    def is_linear_layer(self, parameters: Container[str]) -> bool:
        """Whether this is a product with one of these weights, and no scales."""
        return self.op == "linear" and len(self.inputs) == 2 and self.inputs[1] in parameters

    def refusal(self, problem: str) -> InputError:
        return InputError(f"node {self.origin or self.name!r} ({self.op}): {problem}")


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Mapping[str, Type]
    parameters: Mapping[str, Array]
    nodes: tuple[Node, ...]
    """Each comes after those that it reads."""
    result: str
    outputs: tuple[str, ...]
    """What users call the result's tensors, in the order of `leaves`. The first is the default."""
    types: Mapping[str, Type] = field(default_factory=dict)
    """Every value's type, once it has been inferred."""
    slots: Mapping[str, int] = field(default_factory=dict)
    """The buffer that holds each computed tensor, once memory has been planned."""

    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def readers(self) -> dict[str, list[Node]]:
        """The nodes that read each value."""
        found: dict[str, list[Node]] = {name: [] for name in (*self.inputs, *self.parameters, *self.by_name())}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    def tensor_type(self, name: str) -> TensorType:
        found = self.types[name]
        assert isinstance(found, TensorType), name
        return found

    def output_values(self) -> dict[str, str]:
        """The value behind each output."""
        return dict(zip(self.outputs, self.leaves(self.result), strict=True))

    def last_readers(self) -> dict[str, str]:
        """For each value that is read, the node after which it is no longer needed."""
        return {name: node.name for node in self.nodes for name in node.inputs}

    def outputs_needing(self) -> dict[str, frozenset[str]]:
        """For each value that some output needs, those outputs."""
        found: dict[str, frozenset[str]] = {}
        for output, name in self.output_values().items():
            found[name] = found.get(name, frozenset()) | {output}
        for node in reversed(self.nodes):
            if node.name in found:
                for name in node.inputs:
                    found[name] = found.get(name, frozenset()) | found[node.name]
        return found

    def leaves(self, name: str) -> Iterator[str]:
        """The values inside a `tuple` node, however deep. Any other value is its own leaf."""
        node = next((node for node in self.nodes if node.name == name), None)
        if node is None or node.op != "tuple":
            yield name
            return
        for inner in node.inputs:
            yield from self.leaves(inner)


def prune(graph: Graph) -> Graph:
    """Inputs stay, so that a caller may still pass one that nothing reads."""
    needed = {graph.result, *graph.inputs}
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return replace(
        graph,
        parameters={name: values for name, values in graph.parameters.items() if name in needed},
        nodes=tuple(node for node in graph.nodes if node.name in needed),
        types={name: kind for name, kind in graph.types.items() if name in needed},
    )
