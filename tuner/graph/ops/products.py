"""Products with weights."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.graph.ir import Node, Type
from tuner.graph.operands import floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter


def _infer_product(node: Node, inputs: Sequence[Type]) -> Type:
    x, weight = floats(node, inputs, 2)
    sizes = weight.sizes if node.op == "linear" else weight.sizes[::-1]
    if weight.rows or len(sizes) != 2 or x.sizes[-1:] != sizes[1:]:
        raise node.refusal(f"{x} cannot be multiplied by the weight {weight}")
    return x.with_sizes((*x.sizes[:-1], sizes[0]))


def _express_linear(writer: ExpressionWriter, node: Node) -> None:
    """The compiler adds three inputs to a smoothed one: see smoothing.py."""
    x, weight, *smoothing = node.inputs
    *outer, column = writer.axes(node.name)
    depth = writer.index("k", writer.type(x).sizes[-1])
    row, weights, added = writer.read(x, [*outer, depth]), writer.read(weight, [column, depth]), ""
    if smoothing:
        centre, factors, correction = smoothing
        row = f"({row} - {writer.read(centre, [depth])}) * {writer.read(factors, [depth])}"
        added = f" + {writer.read(correction, [column])}"
    writer.define(node, f"sum({depth}, {row} * {weights}){added}")


register(
    "linear",
    pattern=Pattern.ANCHOR,
    cheapest="int8",
    infer=_infer_product,
    evaluate=lambda node, arrays, offsets: arrays[0] @ arrays[1].T,
    express=_express_linear,
)
register("matmul", infer=_infer_product, evaluate=lambda node, arrays, offsets: arrays[0] @ arrays[1])
