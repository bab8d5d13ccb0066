"""The layout of weights. Each library then packs them for its own register tile, when the bundle is loaded."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node
from tuner.graph.passes import graph_pass


class _Projection(NamedTuple):
    source: str
    weight: str
    bias: str | None


@graph_pass(50)
def lay_out_weights(graph: Graph) -> Graph:
    """Every weight becomes [out, in], so that one kernel serves a model however it was exported."""

    def transpose(builder: Builder, node: Node) -> str | None:
        if node.op != "matmul":
            return None
        x, weight = node.inputs
        if weight not in builder.parameters:
            raise node.refusal("its second operand must be a weight")
        return builder.add("linear", x, builder.constant(np.ascontiguousarray(builder.parameters[weight].T), weight))

    return rewrite(graph, transpose)


@graph_pass(55)
def join_projections(graph: Graph) -> Graph:
    """Queries, keys and values of the same tokens come from one product, which reads and rounds those tokens once."""
    private = {name for name, readers in graph.readers().items() if len(readers) == 1}

    def projection(builder: Builder, name: str) -> _Projection | None:
        node, bias = builder.nodes.get(name), None
        if node and node.op == "add" and name in private:
            name, bias = sorted(node.inputs, key=lambda operand: operand in builder.parameters)
            node = builder.nodes.get(name) if bias in builder.parameters else None
        if (
            node
            and node.op == "linear"
            and len(node.inputs) == 2
            and name in private
            and node.inputs[1] in builder.parameters
        ):
            return _Projection(node.inputs[0], node.inputs[1], bias)
        return None

    def join(builder: Builder, node: Node) -> str | None:
        found = [projection(builder, name) for name in node.inputs[:3]] if node.op == "attention" else []
        parts = [part for part in found if part]
        if len(parts) < 3 or len({part.source for part in parts}) > 1:
            return None
        weights = [builder.parameters[part.weight] for part in parts]
        biases = [
            np.broadcast_to(builder.parameters[part.bias] if part.bias else 0.0, len(weight))
            for part, weight in zip(parts, weights, strict=True)
        ]
        joined = builder.add("linear", parts[0].source, builder.constant(np.concatenate(weights), "projections"))
        if any(part.bias for part in parts):
            joined = builder.add("add", joined, builder.constant(np.concatenate(biases), "projection_biases"))
        ends = np.cumsum([0, *map(len, weights)]).tolist()
        slices = [builder.add("slice", joined, axis=1, start=ends[at], stop=ends[at + 1]) for at in range(3)]
        return builder.add("attention", *slices, *node.inputs[3:], **node.attrs)

    return rewrite(graph, join)
