"""Computing what no input changes, and dropping what no output needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tuner.graph.builder import Builder, rewrite
from tuner.graph.evaluate import evaluate_node
from tuner.graph.ir import Graph, Node, TensorType, prune
from tuner.graph.passes import graph_pass

_NO_BATCH = np.zeros(1, np.int64)
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


@graph_pass(40)
def fold_constants(graph: Graph) -> Graph:
    """Also drops adding 0, multiplying by 1, and reshaping to the same shape."""

    def known(builder: Builder, name: str) -> Any:
        node = builder.nodes.get(name)
        if node is None or node.op != "tuple":
            return builder.parameters.get(name)
        fields = tuple(known(builder, inner) for inner in node.inputs)
        return None if any(field is None for field in fields) else fields

    def fold(builder: Builder, node: Node) -> str | None:
        kind, operands = graph.types[node.name], [known(builder, name) for name in node.inputs]
        if not isinstance(kind, TensorType) or not operands:
            return None
        if not kind.rows and all(operand is not None for operand in operands):
            return builder.constant(evaluate_node(node, operands, {**builder.types, node.name: kind}, _NO_BATCH))
        neutral = node.op in _NEUTRAL and operands[1] is not None and (operands[1] == _NEUTRAL[node.op]).all()
        return node.inputs[0] if (neutral or node.op == "reshape") and builder.types[node.inputs[0]] == kind else None

    return rewrite(graph, fold)


graph_pass(60)(prune)
