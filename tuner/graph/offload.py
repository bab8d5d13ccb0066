"""The passes that give an accelerator its part of a model."""

from __future__ import annotations

from dataclasses import replace

from ragtune.errors import InputError
from tuner.backends import get_backend
from tuner.backends.base import Accelerator
from tuner.graph.builder import Builder, rewrite
from tuner.graph.ir import Graph, Node, prune
from tuner.graph.partition import partition
from tuner.graph.passes import Pass
from tuner.graph.passes.types import take_item


def offload_passes(backend: str) -> list[Pass]:
    accelerator = get_backend(backend).accelerator
    if accelerator is None:
        raise InputError(f"the {backend} back end cannot be a model's accelerator")

    def cut(graph: Graph) -> Graph:
        graph = partition(graph, accelerator.patterns)
        if all(node.op != "accelerator" for node in graph.nodes):
            raise InputError(f"nothing in this model runs on the {backend}, which takes {accelerator.layers}")
        return graph

    return [
        Pass("partition", 64, cut),
        Pass("lower_accelerator", 66, lambda graph: _lower(graph, backend, accelerator)),
    ]


def _lower(graph: Graph, backend: str, accelerator: Accelerator) -> Graph:
    """An accelerator node becomes one kernel for each of its matches, side by side in the order of calls."""

    def lower(builder: Builder, node: Node) -> str | None:
        if node.op != "accelerator":
            return take_item(builder, node)
        body: Graph = node.attrs["body"]
        outside = replace(body, parameters=graph.parameters)
        moved, by_name = dict(zip(body.inputs, node.inputs, strict=True)), body.by_name()
        for names in node.attrs["matches"]:
            match = tuple(by_name[name] for name in names)
            operator, arguments = accelerator.operator_of(outside, match)
            inputs = {name: body.types[name] for name in arguments.values()}
            scales = builder.constant(match[0].attrs["scales"], "scales") if "scales" in match[0].attrs else None
            if scales:
                inputs[scales], moved[scales] = builder.types[scales], scales
            builder.origin = match[0].origin
            moved[names[-1]] = builder.add(
                "kernel",
                *(moved[name] for name in inputs),
                body=Graph(inputs, {}, match, names[-1], names[-1:], body.types),
                accelerator=backend,
                operator=operator,
                arguments={argument: list(inputs).index(name) for argument, name in arguments.items()},
                calibrated=bool(scales),
            )
        return builder.add("tuple", *(moved[name] for name in body.outputs))

    return prune(rewrite(graph, lower))
