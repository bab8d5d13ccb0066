"""Products with weights, and attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import TOKENS, Node, Type
from tuner.graph.operands import floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter, number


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


def _infer_attention(node: Node, inputs: Sequence[Type]) -> Type:
    q, k, v, *bias = floats(node, inputs, 4 if len(inputs) > 3 else 3)
    heads = node.attrs["heads"]
    if q != k or any(x.rows != TOKENS or len(x.sizes) != 1 or x.sizes[0] % heads for x in (q, v)):
        raise node.refusal(f"{q}, {k} and {v} are not the queries, keys and values of {heads} heads")
    if any(x.rows or len(x.sizes) != 2 or x.sizes[0] != heads or x.sizes[1] % 2 == 0 for x in bias):
        raise node.refusal(f"the bias must be [{heads}, 2n - 1], by the distance from key to query, not {bias[0]}")
    return v


def _evaluate_attention(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    heads = node.attrs["heads"]
    q, k, v = (x.reshape(len(x), heads, x.shape[1] // heads).transpose(1, 0, 2) for x in arrays[:3])
    result = np.zeros_like(v)
    for start, stop in itertools.pairwise(offsets):
        scores = q[:, start:stop] @ k[:, start:stop].transpose(0, 2, 1) * node.attrs["scale"]
        distance = np.subtract.outer(np.arange(stop - start), np.arange(stop - start))
        for bias in arrays[3:]:
            scores += bias[:, distance + bias.shape[1] // 2]
        if node.attrs.get("causal"):
            scores[:, distance < 0] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        result[:, start:stop] = weights / weights.sum(-1, keepdims=True) @ v[:, start:stop]
    return result.transpose(1, 0, 2).reshape(arrays[2].shape)


def _express_attention(writer: ExpressionWriter, node: Node) -> None:
    q, k, v, *biases = node.inputs
    heads = node.attrs["heads"]
    depth, width = (writer.type(name).sizes[0] // heads for name in (q, v))
    h, j, d, e = writer.index("h", heads), writer.index("j"), writer.index("d", depth), writer.index("e", width)
    product = f"{writer.read(q, [f'{h} * {depth} + {d}'])} * {writer.read(k, [f'{h} * {depth} + {d}'], row=j)}"
    score = f"sum({d}, {product}) * {number(node.attrs['scale'])}"
    for bias in biases:
        score += " + " + writer.read(bias, [h, f"i - {j} + {writer.type(bias).sizes[1] // 2}"])
    mask = f", {j} <= i" if node.attrs.get("causal") else ""
    weights = writer.let([h, "i", j], f"softmax({j}, {writer.let([h, 'i', j], score)}{mask})")
    # Heads side by side in memory are the node's one axis.
    writer.define(node, f"sum({j}, {weights} * {writer.read(v, [f'{h} * {width} + {e}'], row=j)}{mask})", ["i", h, e])


register(
    "attention",
    pattern=Pattern.ROOT,
    # It has no weights to round ahead of time, and rounding its operands to int8 costs more than it saves.
    cheapest="bfloat16",
    infer=_infer_attention,
    evaluate=_evaluate_attention,
    express=_express_attention,
    longest=lambda node, inputs: inputs[3].sizes[1] // 2 + 1 if len(inputs) > 3 else None,
)
