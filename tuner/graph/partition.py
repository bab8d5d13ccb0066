"""Cutting out the subgraphs that an accelerator can run. The rest stays on the CPU."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.graph.ir import Graph, Node, prune
from tuner.graph.passes.types import infer_types

Match = tuple[Node, ...]


@dataclass(frozen=True)
class ChainPattern:
    """A pattern that a back end declares: operators in a row, each the only reader of the one before."""

    ops: tuple[str, ...]
    accepts: Callable[[Graph, Match], bool] = lambda graph, match: True


def partition(graph: Graph, chains: Sequence[ChainPattern]) -> Graph:
    """Each largest subgraph of matches becomes one `accelerator` node, which gives a tuple.

    Matches are joined where one reads the other, or both read the same tensor. A join is left out if a path between
    the two runs through the CPU, since that path would then start and end at the one node.
    """
    matches = _matches(graph, chains)
    region = {node.name: match[-1].name for match in matches for node in match}
    touching: dict[str, list[str]] = {}
    for match in matches:
        for name in (*(name for node in match for name in node.inputs), match[-1].name):
            if name not in graph.parameters:
                touching.setdefault(name, []).append(match[-1].name)
    pairs = [(one, other) for names in touching.values() for at, one in enumerate(names) for other in names[:at]]
    grew = True
    while grew:  # A join can swallow the path that forbade another.
        grew = False
        for one, other in pairs:
            joined = {name: region[one] if owner == region[other] else owner for name, owner in region.items()}
            if joined != region and _order(graph.nodes, joined) is not None:
                region, grew = joined, True

    by_name, readers = graph.by_name(), graph.readers()
    nodes: list[Node] = []
    for name in _order(graph.nodes, region) or ():
        if name not in region:
            nodes.append(by_name[name])
            continue
        members = tuple(node for node in graph.nodes if region.get(node.name) == name)
        inside = {node.name for node in members}
        outputs = tuple(
            node.name
            for node in members
            if node.name == graph.result or any(reader.name not in inside for reader in readers[node.name])
        )
        inputs = {name: graph.types[name] for node in members for name in node.inputs if name not in inside}
        result = Node(f"{name}'s accelerator", "tuple", outputs)
        body = infer_types(Graph(inputs, {}, (*members, result), result.name, outputs))
        own = [tuple(node.name for node in match) for match in matches if match[0].name in inside]
        nodes.append(Node(result.name, "accelerator", tuple(inputs), {"body": body, "matches": own}, members[0].origin))
        nodes += [Node(output, "item", (result.name,), {"index": at}) for at, output in enumerate(outputs)]
    return prune(infer_types(replace(graph, nodes=tuple(nodes))))


def _matches(graph: Graph, chains: Sequence[ChainPattern]) -> list[Match]:
    """The longest that starts at each node, in an order in which they can run. No node is in two."""
    readers, found = graph.readers(), []
    taken: set[str] = set()
    for node in graph.nodes:
        for chain in sorted(chains, key=lambda chain: -len(chain.ops)):
            match = [node]
            while len(match) < len(chain.ops) and len(readers[match[-1].name]) == 1 and match[-1].name != graph.result:
                match.append(readers[match[-1].name][0])
            is_free = taken.isdisjoint(each.name for each in match)
            if is_free and tuple(each.op for each in match) == chain.ops and chain.accepts(graph, tuple(match)):
                found.append(tuple(match))
                taken.update(each.name for each in match)
    places = {node.name: at for at, node in enumerate(graph.nodes)}
    return sorted(found, key=lambda match: places[match[-1].name])


def _order(nodes: Iterable[Node], region: Mapping[str, str]) -> list[str] | None:
    """The nodes, with each region as one, in an order in which they can run. None if there is a cycle."""
    before: dict[str, dict[str, None]] = {}
    owners = {node.name: region.get(node.name, node.name) for node in nodes}
    for node in nodes:
        sources = (owners[name] for name in node.inputs if name in owners and owners[name] != owners[node.name])
        before.setdefault(owners[node.name], {}).update(dict.fromkeys(sources))
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError:
        return None
