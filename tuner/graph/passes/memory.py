"""The memory plan: tensors that are never needed at the same time share a buffer."""

from __future__ import annotations

import math
from dataclasses import replace

from tuner.graph.ir import Graph
from tuner.graph.passes import graph_pass


@graph_pass(80)
def plan_memory(graph: Graph) -> Graph:
    """A kernel's result never shares with its inputs, and an output keeps its buffer to the end.

    Sizes are for one row, so one plan serves every batch. A buffer holds rows of one kind: tokens, or sequences.
    """
    last_readers = graph.last_readers()
    outputs = set(graph.leaves(graph.result))
    slots: dict[str, int] = {}
    widths: list[int] = []
    free: dict[str | None, list[int]] = {}
    for node in graph.nodes:
        if node.op != "kernel":
            continue
        kind = graph.tensor_type(node.name)
        width, unused = math.prod(kind.sizes), free.setdefault(kind.rows, [])
        if not unused:
            unused.append(len(widths))
            widths.append(0)
        # The tightest that fits, or else the one that must grow least.
        slot = slots[node.name] = min(unused, key=lambda each: (widths[each] < width, abs(widths[each] - width)))
        unused.remove(slot)
        widths[slot] = max(widths[slot], width)
        for name in node.inputs:
            if name in slots and name not in outputs and last_readers[name] == node.name:
                free[graph.tensor_type(name).rows].append(slots[name])
    return replace(graph, slots=slots)
