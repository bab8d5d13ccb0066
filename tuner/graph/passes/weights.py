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
