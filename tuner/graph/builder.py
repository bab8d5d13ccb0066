"""Writing a graph node by node. Front ends and passes both use this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Graph, Node, TensorType, Type
from tuner.graph.registry import type_of


class Builder:
    """Types are inferred as nodes are added, so a mistake is refused where it is made."""

    def __init__(self) -> None:
        self.inputs: dict[str, Type] = {}
        self.parameters: dict[str, Array] = {}
        self.nodes: dict[str, Node] = {}
        self.types: dict[str, Type] = {}
        self.origin = ""
        """Given to the nodes that are added from now on."""
        self._reserved: set[str] = set()

    def input(self, name: str, kind: Type) -> str:
        self.inputs[name] = self.types[name] = kind
        return name

    def constant(self, values: ArrayLike, name: str = "constant") -> str:
        """Floats count as float32, and integers as int64. A matrix of 16 bits is kept so, since weights are large."""
        array = np.asarray(values)
        kind = {"b": "bool", "i": "int64", "u": "int64"}.get(array.dtype.kind, "float32")
        is_narrow = array.ndim > 1 and array.size > 1 and array.dtype.name in ("bfloat16", "float16")
        name = self._fresh(name)
        self.parameters[name] = array if is_narrow else array.astype(kind, copy=False)
        self.types[name] = TensorType(array.shape, kind)
        return name

    def add(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self.put(Node(self._fresh(op), op, inputs, attrs, self.origin))

    def put(self, node: Node) -> str:
        """Add a node that already has its name."""
        self.types[node.name] = type_of(node, [self.types[name] for name in node.inputs])
        self.nodes[node.name] = node
        return node.name

    def tensor_type(self, name: str) -> TensorType:
        found = self.types[name]
        assert isinstance(found, TensorType), name
        return found

    def linear_behind(self, name: str) -> tuple[Node | None, Array | None]:
        """The `linear` node and the bias, if the value is `x @ weight.T` with or without a constant added."""
        node, bias = self.nodes.get(name), None
        if node and node.op == "add":
            product, added = sorted(node.inputs, key=lambda operand: operand in self.parameters)
            bias = self.parameters.get(added)
            node = None if bias is None else self.nodes.get(product)
        if node and node.is_linear_layer(self.parameters) and self.types[node.name] == self.types[name]:
            return node, bias
        return None, None

    def finish(self, outputs: Mapping[str, str]) -> Graph:
        """The graph whose result is these values, by the names that users will call them."""
        return self.finish_with(self.add("tuple", *outputs.values()), tuple(outputs))

    def finish_with(self, result: str, outputs: Sequence[str]) -> Graph:
        return Graph(self.inputs, self.parameters, tuple(self.nodes.values()), result, tuple(outputs), self.types)

    def _fresh(self, stem: str) -> str:
        name, number = stem, len(self.types)
        while name in self.types or name in self._reserved:
            name, number = f"{stem}_{number}", number + 1
        return name


def rewrite(graph: Graph, replacement: Callable[[Builder, Node], str | None]) -> Graph:
    """A copy of the graph. `replacement` gets each node, and names the value that stands for it, or None to keep it."""
    builder = Builder()
    builder._reserved = set(graph.by_name())
    for name, kind in graph.inputs.items():
        builder.input(name, kind)
    for name, values in graph.parameters.items():
        builder.constant(values, name)
    moved: dict[str, str] = {}
    for old in graph.nodes:
        node = replace(old, inputs=tuple(moved.get(name, name) for name in old.inputs))
        builder.origin = node.origin
        moved[node.name] = replacement(builder, node) or builder.put(node)
    return builder.finish_with(moved.get(graph.result, graph.result), graph.outputs)
