"""A model's calls as nodes and edges, with its layers folded into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ragtune.runtime.steps import Steps
from service.models.views import shape_of, timing_of

_LONGEST_LAYER = 200


def drawing(steps: Steps, seconds: Sequence[float], fold: bool, emulated: bool = False) -> dict[str, Any]:
    """Nodes in the order in which they run. One in the `layer` stands for a call of each repeat, and has their time."""
    start, size, times = _layer(steps) if fold else (0, 0, 1)
    nodes: list[dict[str, Any]] = [{"label": one.name, "shape": shape_of(steps, one.name)} for one in steps.inputs]
    places = {one.name: at for at, one in enumerate(steps.inputs)}
    first, edges = len(nodes), set[tuple[int, int]]()
    for at, call in enumerate(steps.calls):
        if start + size <= at < start + size * times:
            places[call.output] = first + start + (at - start) % size
        else:
            places[call.output] = len(nodes)
            edges |= {(places[name], len(nodes)) for name in call.inputs.values() if name in places}
            nodes.append({"label": call.label, "shape": shape_of(steps, call.output), "kernel": call.kernel})
            nodes[-1]["timing"] = timing_of(call, emulated)
        if seconds:
            node = nodes[places[call.output]]
            node["seconds"] = node.get("seconds", 0.0) + seconds[at]
    for name, value in steps.outputs.items():
        if value in places:
            edges.add((places[value], len(nodes)))
        nodes.append({"label": name, "shape": shape_of(steps, value)})
    layer = {"start": first + start, "size": size, "times": times} if times > 1 else None
    return {"nodes": nodes, "edges": sorted(edges), "layer": layer}


def _layer(steps: Steps) -> tuple[int, int, int]:
    """The start, size and count of the repeats that fold away most calls. They have the same kernels and wiring."""
    calls, makers = steps.calls, {call.output: at for at, call in enumerate(steps.calls)}
    sources = [[makers.get(call.inputs[name]) for name in sorted(call.inputs)] for call in calls]

    def repeats(at: int, size: int) -> bool:
        # What a layer reads from the one before it, the first may read from the model's input.
        pairs = zip(sources[at], sources[at + size], strict=False)
        return calls[at].kernel == calls[at + size].kernel and all(a is None or b in (a, a + size) for a, b in pairs)

    best = (0, 0, 1)
    for size in range(1, min(len(calls) // 2, _LONGEST_LAYER) + 1):
        run = 0
        for at in range(len(calls) - size):
            run = run + 1 if repeats(at, size) else 0
            if run // size * size > best[1] * (best[2] - 1):
                best = (at + 1 - run, size, run // size + 1)
    return best
