"""Reductions and normalisations over the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node, Type
from tuner.graph.operands import choice, fixed_axis, floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter, number


def _infer_layer_norm(node: Node, inputs: Sequence[Type]) -> Type:
    x, weight, bias = floats(node, inputs, 3)
    if not x.sizes or not weight.shape == bias.shape == x.sizes[-1:]:
        raise node.refusal(f"the weight {weight} and the bias {bias} must match the last axis of {x}")
    return x


def _evaluate_layer_norm(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    x, weight, bias = arrays
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + node.attrs["eps"]) * weight + bias


def _express_layer_norm(writer: ExpressionWriter, node: Node) -> None:
    *row, last = writer.indices(node.name)
    x, weight, bias = (writer.broadcast(name, writer.axes(node.name)) for name in node.inputs)
    centred = f"({x} - {writer.let(row, f'mean({last}, {x})')})"
    scale = writer.let(row, f"1 / sqrt(mean({last}, {centred} * {centred}) + {number(node.attrs['eps'])})")
    writer.define(node, f"{centred} * {scale} * {weight} + {bias}")


register(
    "layer_norm",
    pattern=Pattern.ROW_REDUCTION,
    infer=_infer_layer_norm,
    evaluate=_evaluate_layer_norm,
    express=_express_layer_norm,
)


def _infer_reduce(node: Node, inputs: Sequence[Type]) -> Type:
    choice(node, "how", ("sum", "mean", "max", "min"))
    (x,) = floats(node, inputs, 1)
    return x.with_sizes((*x.sizes[: fixed_axis(node, x, -1)], 1))


def _express_reduce(writer: ExpressionWriter, node: Node) -> None:
    (x,) = node.inputs
    index = writer.index("k", writer.type(x).sizes[-1])
    writer.define(node, f"{node.attrs['how']}({index}, {writer.read(x, [*writer.axes(node.name)[:-1], index])})")


register(
    "reduce",
    pattern=Pattern.ROW_REDUCTION,
    infer=_infer_reduce,
    evaluate=lambda node, arrays, offsets: getattr(np, node.attrs["how"])(arrays[0], axis=-1, keepdims=True),
    express=_express_reduce,
)


def _infer_softmax(node: Node, inputs: Sequence[Type]) -> Type:
    (x,) = floats(node, inputs, 1)
    fixed_axis(node, x, -1)
    return x


def _evaluate_softmax(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    weights = np.exp(arrays[0] - arrays[0].max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _express_softmax(writer: ExpressionWriter, node: Node) -> None:
    axes = writer.axes(node.name)
    writer.define(node, f"softmax({axes[-1]}, {writer.read(node.inputs[0], axes)})")


register(
    "softmax", pattern=Pattern.ROW_REDUCTION, infer=_infer_softmax, evaluate=_evaluate_softmax, express=_express_softmax
)
