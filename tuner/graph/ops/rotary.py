"""Sines and cosines of a token's position, and the rotation of queries and keys by them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import TOKENS, Node, TensorType, Type
from tuner.graph.operands import choice, floats, head_size
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter


def _infer_sinusoid(node: Node, inputs: Sequence[Type]) -> Type:
    """The `function` of a token's position, counted from `start`, times each frequency."""
    choice(node, "function", ("sin", "cos"))
    (frequencies,) = floats(node, inputs, 1)
    if frequencies.rows or not frequencies.sizes:
        raise node.refusal(f"the frequencies must be a constant with an axis, not {frequencies}")
    return TensorType((TOKENS, *frequencies.sizes))


def _evaluate_sinusoid(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    """The angle is rounded to float32, as the original's is. That moves it by 1e-3 at 16,000 tokens."""
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets)) + node.attrs.get("start", 0)
    angles = np.multiply.outer(positions.astype(np.float32), arrays[0].astype(np.float32))
    return getattr(np, node.attrs["function"])(angles.astype(arrays[0].dtype))


def _express_sinusoid(writer: ExpressionWriter, node: Node) -> None:
    position = f"(i + {node.attrs['start']})" if node.attrs.get("start") else "i"
    frequency = writer.read(node.inputs[0], writer.axes(node.name))
    writer.define(node, f"{node.attrs['function']}({position} * {frequency})")


register(
    "sinusoid",
    pattern=Pattern.ELEMENTWISE,
    infer=_infer_sinusoid,
    evaluate=_evaluate_sinusoid,
    express=_express_sinusoid,
)


def _infer_rotary(node: Node, inputs: Sequence[Type]) -> Type:
    """`x * cos + partner * sin` in the first elements of each head, as many as `cos` has. The rest stay as they are.

    An element's partner is in the other half of those, or next to it if `interleaved`. The signs are in `sin`.
    """
    x, cos, sin = floats(node, inputs, 3)
    size = head_size(node, x)
    if cos != sin or cos.rows != x.rows or len(cos.sizes) != 1 or cos.sizes[0] % 2 or cos.sizes[0] > size:
        raise node.refusal(f"{cos} and {sin} are not the cosines and sines for pairs in heads of {size}")
    return x


def _evaluate_rotary(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    (x, cos, sin), heads = arrays, node.attrs["heads"]
    width = cos.shape[1]
    partners = np.arange(width) ^ 1 if node.attrs.get("interleaved") else np.roll(np.arange(width), width // 2)
    result = x.reshape(len(x), heads, x.shape[1] // heads).copy()
    result[..., :width] = result[..., :width] * cos[:, None] + result[..., partners] * sin[:, None]
    return result.reshape(x.shape)


def _unsliced(writer: ExpressionWriter, value: str) -> tuple[str, int]:
    """What this is a slice of, and where it starts there. A slice that is read past its ends would be copied."""
    node = writer.body.by_name().get(value)
    if node is None or node.op != "slice" or node.inputs[0] in writer.head_sizes:
        return value, 0
    return node.inputs[0], node.attrs["start"]


def _express_rotary(writer: ExpressionWriter, node: Node) -> None:
    x, cos, sin = node.inputs
    size, width = head_size(node, writer.type(x)), writer.type(cos).sizes[0]
    h, d = writer.index("h", node.attrs["heads"]), writer.index("d", size)
    # Two reads at fixed distances are whole vectors. One read at a computed place would be a gather.
    leads, step = (f"{d} % 2 == 0", 1) if node.attrs.get("interleaved") else (f"{d} < {width // 2}", width // 2)
    x, start = _unsliced(writer, x)
    own, later, earlier = (writer.read_head(x, h, d, size, shift=start + each) for each in (0, step, -step))
    # A bare index must have its axis's size.
    cos, sin = (writer.read(table, [d if width == size else f"{d} + 0"]) for table in (cos, sin))
    turned = f"{own} * {cos} + where({leads}, {later}, {earlier}) * {sin}"
    writer.define_heads(node, turned if width == size else f"where({d} < {width}, {turned}, {own})", h, d)


register("rotary", pattern=Pattern.SHUFFLE, infer=_infer_rotary, evaluate=_evaluate_rotary, express=_express_rotary)
