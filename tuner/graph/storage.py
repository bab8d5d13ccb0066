"""Which of a model's tensors may pass from kernel to kernel in bfloat16."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.graph.ir import TOKENS, Graph, Node
from tuner.graph.registry import Pattern, find


def narrow_tensors(graph: Graph, nodes: Sequence[Node], with_inputs: bool) -> frozenset[str]:
    """Of these nodes of an unfused graph, those over tokens that pass from one product or attention to the next.

    Errors would add up in what is added to or normalised: that is the residual stream. With `with_inputs`, the
    input of a product is among them even if it is also added to, as it is where each layer ends with a norm.
    """
    outputs, readers = set(graph.leaves(graph.result)), graph.readers()

    def is_operand(node: Node) -> bool:
        kind, uses = graph.types[node.name], readers[node.name]
        if node.name in outputs or getattr(kind, "rows", None) != TOKENS or getattr(kind, "dtype", "") != "float32":
            return False
        if with_inputs and any(each.op == "linear" and each.inputs[0] == node.name for each in uses):
            return True
        return node.name in after_weights and not any(map(_reads_on, uses))

    # Positions and their angles come from no weight, and have to stay exact.
    after_weights: set[str] = set()
    for node in nodes:
        if node.op == "linear" or not after_weights.isdisjoint(node.inputs):
            after_weights.add(node.name)
    return frozenset(node.name for node in nodes if is_operand(node))


def _reads_on(node: Node) -> bool:
    return node.op == "add" or find(node.op, "pattern") is Pattern.ROW_REDUCTION
