"""With one query for each sequence, keys and values that are plain projections of the tokens need not be computed.

    q . (Wk x + bk)  =  (Wk.T q) . x + a constant, which softmax ignores
    sum(p * (Wv x + bv))  =  Wv sum(p * x) + bv

So each head attends to the tokens themselves, and both weights multiply one row for each sequence.
"""

from __future__ import annotations

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node, prune
from tuner.graph.ops.attention import extras_of
from tuner.graph.passes import graph_pass
from tuner.graph.passes.projections import projections


@graph_pass(53)
def absorb_projections(graph: Graph) -> Graph:
    by_result = {each.result: each for each in projections(graph)}

    def absorb(builder: Builder, node: Node) -> str | None:
        if node.op != "attention" or not _is_plain(graph, node):
            return None
        keys, values = (by_result.get(name) for name in node.inputs[1:3])
        if not keys or not values or keys.x != values.x:
            return None
        heads, (x, _) = node.attrs["heads"], builder.nodes[keys.product].inputs
        width = graph.parameters[keys.weight].shape[1]

        def product(rows: str, table: Array, name: str) -> str:
            weight = builder.constant(np.ascontiguousarray(table, np.float32), name)
            return builder.add("head_product", rows, weight, flat=True)

        to_keys, to_values = (graph.parameters[each.weight].reshape(heads, -1, width) for each in (keys, values))
        queries = product(node.inputs[0], to_keys.swapaxes(1, 2), "key_heads")
        mixed = builder.add("attention", queries, x, x, *node.inputs[3:], **{**node.attrs, "kv_heads": 1})
        result = product(mixed, to_values, "value_heads")
        return builder.add("add", result, builder.constant(values.bias_values(graph).copy())) if values.bias else result

    return prune(rewrite(graph, absorb))


def _is_plain(graph: Graph, node: Node) -> bool:
    """Whether one query asks, each head has keys of its own, and the weights sum to 1 whatever is added to all scores.

    An empty sequence has no weights, but its row is set to 0 later.
    """
    own_keys = node.attrs.get("kv_heads") in (None, node.attrs["heads"])
    sees_a_key = all(
        role == "places" or (role in ("bias", "slopes") and np.isfinite(graph.parameters.get(name, np.nan)).all())
        for role, name in extras_of(node, node.inputs).items()
    )
    return "query" in node.attrs and own_keys and sees_a_key and not node.attrs.get("softcap")
