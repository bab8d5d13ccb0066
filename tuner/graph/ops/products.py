"""Products with weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tuner.graph.ir import Node, Type
from tuner.graph.operands import floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter


def _infer_product(node: Node, inputs: Sequence[Type]) -> Type:
    """A `linear` may have a third input, which each channel of `x` is multiplied by first."""
    x, weight, *scales = floats(node, inputs, 3 if node.op == "linear" and len(inputs) > 2 else 2)
    sizes = weight.sizes if node.op == "linear" else weight.sizes[::-1]
    depths = {x.sizes[-1:], *(scale.shape for scale in scales)}
    if weight.rows or len(sizes) != 2 or depths != {sizes[1:]}:
        raise node.refusal(f"{x} cannot be multiplied by the weight {weight}")
    return x.with_sizes((*x.sizes[:-1], sizes[0]))


def _express_linear(writer: ExpressionWriter, node: Node) -> None:
    x, weight, *scales = node.inputs
    *outer, column = writer.axes(node.name)
    depth = writer.index("k", writer.type(x).sizes[-1])
    factors = [writer.read(x, [*outer, depth]), writer.read(weight, [column, depth])]
    factors += [writer.read(name, [depth]) for name in scales]
    writer.define(node, f"sum({depth}, {' * '.join(factors)})")


register(
    "linear",
    pattern=Pattern.ANCHOR,
    cheapest="int8",
    infer=_infer_product,
    evaluate=lambda node, arrays, offsets: math.prod(arrays[2:], start=arrays[0]) @ arrays[1].T,
    express=_express_linear,
)
register("matmul", infer=_infer_product, evaluate=lambda node, arrays, offsets: arrays[0] @ arrays[1])
