"""The memory plan: tensors that are never needed at the same time share a buffer."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.graph.ir import Graph
from tuner.graph.passes import graph_pass


class Write(NamedTuple):
    """A kernel's result, and the tensors that it is computed from."""

    name: str
    rows: str | None
    width: int
    reads: Collection[str]


@graph_pass(80)
def plan_memory(graph: Graph) -> Graph:
    kernels = [(node, graph.tensor_type(node.name)) for node in graph.nodes if node.op == "kernel"]
    writes = [Write(node.name, kind.rows, math.prod(kind.sizes), node.inputs) for node, kind in kernels]
    return replace(graph, slots=share_buffers(writes, set(graph.leaves(graph.result))))


def share_buffers(writes: Sequence[Write], outputs: Collection[str]) -> dict[str, int]:
    """A kernel's result never shares with its inputs, and an output keeps its buffer to the end.

    Sizes are for one row, so one plan serves every batch. A buffer holds rows of one kind: tokens, or sequences.
    Several writes may give one tensor, and the plan then holds for any choice among them.
    """
    last_use = {name: at for at, write in enumerate(writes) for name in (*write.reads, write.name)}
    kinds = {write.name: write.rows for write in writes}
    slots: dict[str, int] = {}
    widths: list[int] = []
    free: dict[str | None, list[int]] = {}
    for at, (name, rows, width, reads) in enumerate(writes):
        if name not in slots:
            unused = free.setdefault(rows, [])
            if not unused:
                unused.append(len(widths))
                widths.append(0)
            # The tightest that fits, or else the one that must grow least.
            slot = slots[name] = min(unused, key=lambda each: (widths[each] < width, abs(widths[each] - width)))
            unused.remove(slot)
            widths[slot] = max(widths[slot], width)
        for read in dict.fromkeys(reads):
            if read in slots and read not in outputs and last_use[read] == at:
                free[kinds[read]].append(slots[read])
    return slots
