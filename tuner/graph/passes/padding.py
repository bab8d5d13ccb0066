"""From a padded, masked graph to one over packed tokens."""

from __future__ import annotations

from tuner.graph.ir import Graph
from tuner.graph.ops.padded import PREFIX
from tuner.graph.padding import pack
from tuner.graph.passes import graph_pass


@graph_pass(20)
def remove_padding(graph: Graph) -> Graph:
    """Refuses, naming the node, where padding shows in the result. A packed graph is left as it is."""
    return pack(graph).graph if any(node.op.startswith(PREFIX) for node in graph.nodes) else graph
