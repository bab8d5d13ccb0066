"""Tuples, and the nodes that hold a graph. None of these computes anything of its own."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.runtime.arrays import Array
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import Graph, Node, TupleType, Type
from tuner.graph.registry import Pattern, register

register(
    "tuple",
    pattern=Pattern.TUPLE,
    infer=lambda node, inputs: TupleType(tuple(inputs)),
    evaluate=lambda node, arrays, offsets: tuple(arrays),
    express=lambda writer, node: None,
)


def _infer_item(node: Node, inputs: Sequence[Type]) -> Type:
    index: int = node.attrs["index"]
    if len(inputs) != 1 or not isinstance(inputs[0], TupleType) or not 0 <= index < len(inputs[0].fields):
        raise node.refusal(f"there is no item {index} in {', '.join(map(str, inputs))}")
    return inputs[0].fields[index]


register("item", infer=_infer_item, evaluate=lambda node, arrays, offsets: arrays[0][node.attrs["index"]])


def _infer_body(node: Node, inputs: Sequence[Type]) -> Type:
    body: Graph = node.attrs["body"]
    return body.types[body.result]


def _evaluate_body(node: Node, arrays: Sequence[Array], offsets: Array) -> tuple[Array, ...]:
    body: Graph = node.attrs["body"]
    return tuple(evaluate(body, dict(zip(body.inputs, arrays, strict=True)), offsets).values())


register(
    "kernel",
    pattern=Pattern.OPAQUE,
    infer=_infer_body,
    evaluate=lambda node, arrays, offsets: _evaluate_body(node, arrays, offsets)[0],
)
register("accelerator", infer=_infer_body, evaluate=_evaluate_body)
