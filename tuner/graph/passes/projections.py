"""Projections of the same tokens come from one product, which reads and rounds those tokens once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node, prune
from tuner.graph.passes import graph_pass
from tuner.graph.registry import Pattern, find


@dataclass(frozen=True)
class Projection:
    """A product with a weight, and the constant that is added to it, if any."""

    product: str
    result: str
    x: str
    weight: str
    bias: str | None
    width: int

    def bias_values(self, graph: Graph) -> Array:
        return np.broadcast_to(graph.parameters[self.bias].ravel() if self.bias else np.float32(0), self.width)


def projections(graph: Graph) -> Iterator[Projection]:
    readers = graph.readers()
    for node in graph.nodes:
        if not node.is_linear_layer(graph.parameters):
            continue
        (x, weight), result, bias = node.inputs, node.name, None
        width = len(graph.parameters[weight])
        match readers[node.name]:
            case [Node(op="add") as reader]:
                other = reader.inputs[1] if reader.inputs[0] == node.name else reader.inputs[0]
                if other in graph.parameters and graph.parameters[other].shape in ((), (1,), (width,)):
                    result, bias = reader.name, other
        yield Projection(node.name, result, x, weight, bias, width)


@graph_pass(55)
def join_projections(graph: Graph) -> Graph:
    """Joins attention's queries, keys and values, and a feed-forward's gate with what it gates."""
    graph = prune(graph)
    meetings, nodes = {each.product: group for group in _siblings(graph) for each in group}, graph.by_name()
    slices: dict[str, tuple[str, int, int]] = {}
    constants: dict[tuple[tuple[str, str | None], ...], list[str]] = {}

    def add_joined(builder: Builder, x: str, group: Sequence[Projection]) -> None:
        # Layers that share their weights share the joined ones too.
        if (key := tuple((each.weight, each.bias) for each in group)) not in constants:
            constants[key] = _joined_constants(builder, graph, group)
        weight, *bias = constants[key]
        joined, start = builder.add("linear", x, weight), 0
        joined = builder.add("add", joined, *bias) if bias else joined
        for each in group:
            slices[each.result] = joined, start, start + each.width
            start += each.width

    def join(builder: Builder, node: Node) -> str | None:
        if node.name in meetings:
            group = meetings[node.name]
            builder.origin = _joined_name([nodes[each.product].origin for each in group])
            if group[0].result not in slices:
                add_joined(builder, node.inputs[0], group)
        if node.name not in slices:
            return None
        joined, start, stop = slices[node.name]
        return builder.add("slice", joined, axis=-1, start=start, stop=stop)

    return rewrite(graph, join)


def _joined_name(names: Sequence[str]) -> str:
    """`layer.query+key` for `layer.query` and `layer.key`."""
    stems = (names[0][: at + 1] for at, character in enumerate(names[0]) if character in "./")
    stem = max((each for each in stems if all(name.startswith(each) for name in names)), key=len, default="")
    return stem + "+".join(dict.fromkeys(name.removeprefix(stem) for name in names))


def _siblings(graph: Graph) -> Iterator[list[Projection]]:
    """Projections of one value that meet again.

    Anything but another product or a pool may lie on the way: rotations, norms, activations. They must be needed by the
    same outputs, so that joining them gives no output more to compute.
    """
    free, needing = {each.product: each for each in projections(graph)}, graph.outputs_needing()
    behind: dict[str, list[str]] = {}
    for node in graph.nodes:
        reached = [each for name in node.inputs for each in behind.get(name, ()) if each in free]
        reached = list(dict.fromkeys(reached))
        if node.op in ("attention", "multiply"):
            groups: dict[tuple[str, frozenset[str]], list[Projection]] = {}
            for name in reached:
                groups.setdefault((free[name].x, needing[name]), []).append(free[name])
            for group in groups.values():
                if len(group) > 1:
                    yield [free.pop(each.product) for each in group]
        is_anchor = find(node.op, "pattern") in (Pattern.ANCHOR, Pattern.ROOT)
        behind[node.name] = [node.name] if is_anchor else reached


def _joined_constants(builder: Builder, graph: Graph, group: Sequence[Projection]) -> list[str]:
    """The weight, and the bias if any has one."""
    weights = [graph.parameters[each.weight] for each in group]
    if len({weight.dtype for weight in weights}) > 1:
        weights = [weight.astype(np.float32) for weight in weights]
    names = [builder.constant(np.concatenate(weights), "projections")]
    if any(each.bias for each in group):
        biases = np.concatenate([each.bias_values(graph) for each in group])
        names.append(builder.constant(biases, "projection_biases"))
    return names
