"""Passes: functions from graph to graph. A module here registers one, with its place in the order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.graph.ir import Graph
from tuner.graph.registry import import_all

PassFunction = Callable[[Graph], Graph]
Watcher = Callable[[str, Graph], None]


@dataclass(frozen=True)
class Pass:
    name: str
    order: int
    function: PassFunction


_PASSES: dict[str, Pass] = {}


def graph_pass(order: int) -> Callable[[PassFunction], PassFunction]:
    """Register a pass under its function's name. Lower orders run first."""

    def add(function: PassFunction) -> PassFunction:
        _PASSES[function.__name__] = Pass(function.__name__, order, function)
        return function

    return add


def all_passes(extra: Sequence[Pass] = ()) -> list[Pass]:
    import_all(__name__)
    return sorted([*_PASSES.values(), *extra], key=lambda each: (each.order, each.name))


def run_passes(
    graph: Graph, watch: Watcher | None = None, *, until: str | None = None, extra: Sequence[Pass] = ()
) -> Graph:
    """`watch` is shown the graph as imported, and after each pass. `until` names the last pass to run.

    `extra` are passes for this run alone, such as those that need the user's samples or a device.
    """
    if watch:
        watch("imported", graph)
    for each in all_passes(extra):
        graph = each.function(graph)
        if watch:
            watch(each.name, graph)
        if each.name == until:
            break
    return graph
