"""The layout of weights. Each library then packs them for its own register tile, when the bundle is loaded."""

from __future__ import annotations

import numpy as np

from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node
from tuner.graph.passes import graph_pass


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

    def join(builder: Builder, node: Node) -> str | None:
        if node.op != "attention":
            return None
        sources, weights, biases, has_bias = set(), [], [], False
        for name in node.inputs[:3]:
            linear, bias = builder.linear_behind(name)
            if linear is None or not private.issuperset((name, linear.name)):
                return None
            sources.add(linear.inputs[0])
            weights.append(builder.parameters[linear.inputs[1]])
            biases.append(np.broadcast_to(0.0 if bias is None else bias, len(weights[-1])))
            has_bias |= bias is not None
        if len(sources) > 1:
            return None
        joined = builder.add("linear", sources.pop(), builder.constant(np.concatenate(weights), "projections"))
        if has_bias:
            joined = builder.add("add", joined, builder.constant(np.concatenate(biases), "projection_biases"))
        ends = np.cumsum([0, *map(len, weights)]).tolist()
        slices = [builder.add("slice", joined, axis=1, start=ends[at], stop=ends[at + 1]) for at in range(3)]
        return builder.add("attention", *slices, *node.inputs[3:], **node.attrs)

    return rewrite(graph, join)
