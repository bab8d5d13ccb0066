"""Shapes and types, and the flattening of tuples."""

from __future__ import annotations

from dataclasses import replace

from ragtune.errors import InputError
from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node, TupleType, Type
from tuner.graph.passes import graph_pass


@graph_pass(10)
def infer_types(graph: Graph) -> Graph:
    """Give every value its type. Tokens and sequences are counted by name, since each batch has its own number."""
    known = {*graph.inputs, *graph.parameters}
    for node in graph.nodes:
        if missing := [name for name in node.inputs if name not in known]:
            raise node.refusal(f"it reads {missing[0]}, which nothing before it gives")
        known.add(node.name)
    return rewrite(graph, lambda builder, node: None)


def take_item(builder: Builder, node: Node) -> str | None:
    """For `rewrite`: the value itself, in place of an item of a `tuple` node."""
    source = builder.nodes.get(node.inputs[0]) if node.op == "item" else None
    return source.inputs[node.attrs["index"]] if source and source.op == "tuple" else None


@graph_pass(15)
def flatten_tuples(graph: Graph) -> Graph:
    """A tuple input `x` becomes the tensors `x.0`, `x.1.0` and so on, and an item of a tuple becomes that value."""
    inputs: dict[str, Type] = {}
    tuples: list[Node] = []

    def declare(name: str, kind: Type) -> str:
        if isinstance(kind, TupleType):
            fields = tuple(declare(f"{name}.{at}", inner) for at, inner in enumerate(kind.fields))
            tuples.append(Node(name, "tuple", fields))
        else:
            inputs[name] = kind
        return name

    for name, kind in graph.inputs.items():
        declare(name, kind)
    flat = rewrite(replace(graph, inputs=inputs, nodes=(*tuples, *graph.nodes)), take_item)
    if (count := len(list(flat.leaves(flat.result)))) != len(flat.outputs):
        raise InputError(f"the result has {count} tensors, but {len(flat.outputs)} names")
    return flat
