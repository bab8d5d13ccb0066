"""Reductions and normalisations over the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node, Type
from tuner.graph.operands import choice, fixed_axis, floats, head_size
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter, number


def _infer_layer_norm(node: Node, inputs: Sequence[Type]) -> Type:
    """The bias may be left out."""
    x, *affine = floats(node, inputs, 3 if len(inputs) > 2 else 2)
    if not x.sizes or any(each.shape != x.sizes[-1:] for each in affine):
        named = " and ".join(f"the {name} {each}" for name, each in zip(("weight", "bias"), affine, strict=False))
        raise node.refusal(f"{named} must match the last axis of {x}")
    return x


def _evaluate_layer_norm(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    x, weight, *bias = arrays
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + float(node.attrs["eps"]))
    return sum(bias, start=normed * weight)


def _express_layer_norm(writer: ExpressionWriter, node: Node) -> None:
    *row, last = writer.indices(node.name)
    x, weight, *bias = (writer.broadcast(name, writer.axes(node.name)) for name in node.inputs)
    centred = f"({x} - {writer.let(row, f'mean({last}, {x})')})"
    scale = writer.let(row, f"1 / sqrt(mean({last}, {centred} * {centred}) + {number(node.attrs['eps'])})")
    writer.define(node, " + ".join([f"{centred} * {scale} * {weight}", *bias]))


register(
    "layer_norm",
    pattern=Pattern.ROW_REDUCTION,
    infer=_infer_layer_norm,
    evaluate=_evaluate_layer_norm,
    express=_express_layer_norm,
)


def _infer_rms_norm(node: Node, inputs: Sequence[Type]) -> Type:
    """Each of the `heads` is normed alone."""
    x, weight = floats(node, inputs, 2)
    if weight.shape != (head_size(node, x),):
        raise node.refusal(f"the weight {weight} must match {x} divided among {node.attrs['heads']} heads")
    return x


def _evaluate_rms_norm(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    x, weight = arrays
    heads = x.reshape(-1, len(weight))
    return (heads / np.sqrt((heads * heads).mean(-1, keepdims=True) + node.attrs["eps"]) * weight).reshape(x.shape)


def _express_rms_norm(writer: ExpressionWriter, node: Node) -> None:
    x, weight = node.inputs
    (place,), (size,), several = writer.axes(weight), writer.type(weight).sizes, node.attrs["heads"] > 1
    head = [writer.index("h", node.attrs["heads"])] if several else []
    element = writer.read_head(x, head[0], place, size) if several else writer.read(x, [place])
    inverse = f"1 / sqrt(mean({place}, {element} * {element}) + {number(node.attrs['eps'])})"
    term = f"{element} * {writer.let([*writer.row(x), *head], inverse)} * {writer.read(weight, [place])}"
    if several:
        writer.define_heads(node, term, head[0], place)
    else:
        writer.define(node, term)


register(
    "rms_norm",
    pattern=Pattern.ROW_REDUCTION,
    infer=_infer_rms_norm,
    evaluate=_evaluate_rms_norm,
    express=_express_rms_norm,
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
