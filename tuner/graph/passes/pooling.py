"""When only one token of each sequence is pooled, the last layer computes only that token's row.

    pool(f(attention(q(x), k(x), v(x)), x))   becomes   f(attention(q(pool(x)), k(x), v(x)), pool(x))

The nodes over all tokens stay for the outputs that need them, and both sets read the same parameters.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import TOKENS, Graph, Node, TensorType, prune
from tuner.graph.ops.attention import extras_of
from tuner.graph.ops.segments import PICKS
from tuner.graph.passes import graph_pass
from tuner.graph.passes.projections import Projection, projections
from tuner.graph.registry import Pattern, find

_BY_ROW = (Pattern.ELEMENTWISE, Pattern.VIEW, Pattern.SHUFFLE, Pattern.ROW_REDUCTION, Pattern.TUPLE)
_PRODUCTS = ("linear", "head_product", "attention")


class _Pick(NamedTuple):
    how: str
    places: tuple[str, ...]
    """The value that says which token, for "at"."""


@graph_pass(52)
def pool_early(graph: Graph) -> Graph:
    for pick in sorted(set(filter(None, map(_pick_of, graph.nodes)))):
        graph = _push(_split_queries(_places_first(prune(graph), pick), pick), pick)
    return graph


def _pick_of(node: Node) -> _Pick | None:
    return _Pick(node.attrs["how"], node.inputs[1:]) if node.op == "pool" and node.attrs["how"] in PICKS else None


def _places_first(graph: Graph, pick: _Pick) -> Graph:
    """So that any layer can pool by them."""
    needed = set(pick.places)
    for node in reversed(graph.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: node.name not in needed)))


def _places_by_row(graph: Graph, node: Node) -> list[int]:
    """The inputs of which a row of the result needs only its own row. None are, if the node mixes rows otherwise."""
    if node.op == "attention":
        extras = extras_of(node, range(len(node.inputs)))
        return [0, extras["by_query"]] if "by_query" in extras else [0]
    if find(node.op, "pattern") not in _BY_ROW and node.op not in (*_PRODUCTS, "concatenate"):
        return []
    kinds = enumerate(graph.types[name] for name in node.inputs)
    return [place for place, kind in kinds if not isinstance(kind, TensorType) or kind.rows == TOKENS]


def _plan(graph: Graph, pick: _Pick) -> dict[str, list[int]]:
    """The nodes of which the pooled outputs need one row alone, each with the places of the inputs that it pools."""
    needing, values = graph.outputs_needing(), graph.output_values()
    pools = [node for node in graph.nodes if _pick_of(node) == pick]
    whole = {values[output] for pool in pools for output in needing[pool.name]} | set(pick.places)
    wanted = {pool.inputs[0] for pool in pools}
    plan = {}
    for node in reversed(graph.nodes):
        if _pick_of(node) or not (node.name in whole or node.name in wanted):
            continue
        places = [] if node.name in whole else _places_by_row(graph, node)
        if places:
            plan[node.name] = places
        for place, name in enumerate(node.inputs):
            (wanted if place in places else whole).add(name)
    return plan


def _push(graph: Graph, pick: _Pick) -> Graph:
    plan = _plan(graph, pick)
    if not any(node.op in _PRODUCTS and node.name in plan for node in graph.nodes):
        return graph
    rows: dict[str, str] = {}

    def row_of(builder: Builder, name: str) -> str:
        if name not in rows:
            source = builder.nodes.get(name)
            if source and source.op == "tuple":
                rows[name] = builder.add("tuple", *(row_of(builder, field) for field in source.inputs))
            else:
                is_tokens = builder.tensor_type(name).rows == TOKENS
                rows[name] = builder.add("pool", name, *pick.places, how=pick.how) if is_tokens else name
        return rows[name]

    def push(builder: Builder, node: Node) -> str | None:
        if _pick_of(node) == pick and node.inputs[0] in plan:
            # An empty sequence pools to 0, which the nodes since the earlier pool have made something else.
            return builder.add("zero_if_empty", rows[node.inputs[0]])
        if node.name in plan:
            inputs = [row_of(builder, name) if at in plan[node.name] else name for at, name in enumerate(node.inputs)]
            attrs = dict(node.attrs)
            if node.op == "attention":
                attrs["query"] = pick.how
                if pick.places:
                    attrs["extras"], inputs = (*extras_of(node, inputs), "places"), [*inputs, *pick.places]
            rows[node.name] = builder.add(node.op, *inputs, **attrs)
        return None

    return prune(rewrite(graph, push))


def _split_queries(graph: Graph, pick: _Pick) -> Graph:
    """Where one product gives the pooled queries and also the keys, each slice of it becomes a product of its own."""
    plan, readers = _plan(graph, pick), graph.readers()
    sources: dict[str, Projection] = {}
    for each in projections(graph):
        parts = readers[each.result]
        if each.product not in plan and any(part.name in plan for part in parts) and _are_columns(graph, parts):
            sources |= {part.name: each for part in parts}

    def split(builder: Builder, node: Node) -> str | None:
        if (source := sources.get(node.name)) is None:
            return None
        columns, product = slice(node.attrs["start"], node.attrs["stop"]), builder.nodes[source.product]
        builder.origin = product.origin
        weight = builder.constant(graph.parameters[source.weight][columns], source.weight)
        part = builder.add("linear", product.inputs[0], weight)
        return builder.add("add", part, builder.constant(source.bias_values(graph)[columns])) if source.bias else part

    return prune(rewrite(graph, split)) if sources else graph


def _are_columns(graph: Graph, nodes: list[Node]) -> bool:
    """Whether they are slices of the last axis that do not overlap."""
    if any(n.op != "slice" or n.attrs["axis"] not in (-1, len(graph.tensor_type(n.name).shape) - 1) for n in nodes):
        return False
    bounds = sorted((node.attrs["start"], node.attrs["stop"]) for node in nodes)
    return all(first[1] <= second[0] for first, second in itertools.pairwise(bounds))
