"""Operators on tokens by their places: a token's neighbours, a chosen token, and a limit on their count."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Node, TensorType, Type
from tuner.graph.operands import floats
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter


def _features(node: Node, x: TensorType) -> int:
    if x.rows != TOKENS or len(x.sizes) != 1:
        raise node.refusal(f"it takes tokens with one axis of features, not {x}")
    return x.sizes[0]


def _infer_neighbours(node: Node, inputs: Sequence[Type]) -> Type:
    (x,) = floats(node, inputs, 1)
    return TensorType((TOKENS, node.attrs["size"] * _features(node, x)))


def _evaluate_neighbours(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    """The `size` tokens around each, side by side, with zeros beyond its sequence."""
    size, (x,) = node.attrs["size"], arrays
    result = np.zeros((len(x), size * x.shape[1]), x.dtype)
    for start, stop in itertools.pairwise(offsets):
        padded = np.pad(x[start:stop], ((size // 2, size // 2), (0, 0)))
        result[start:stop] = np.hstack([padded[place : place + stop - start] for place in range(size)])
    return result


def _express_neighbours(writer: ExpressionWriter, node: Node) -> None:
    size, (x,) = node.attrs["size"], node.inputs
    place, feature = writer.index("w", size), writer.axes(x)[0]
    writer.define_heads(node, writer.read(x, [feature], row=f"i + {place} - {size // 2}"), place, feature)


def _infer_last_marked(node: Node, inputs: Sequence[Type]) -> Type:
    """The place of each sequence's last token whose mark is 1 and not 0, or else of its first."""
    (marks,) = floats(node, inputs, 1)
    if _features(node, marks) != 1:
        raise node.refusal(f"it takes one mark for each token, not {marks}")
    return TensorType((SEGMENTS, 1))


def _evaluate_last_marked(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    places = [np.flatnonzero(arrays[0][start:stop]).max(initial=0) for start, stop in itertools.pairwise(offsets)]
    return np.array(places, arrays[0].dtype).reshape(-1, 1)


def _express_last_marked(writer: ExpressionWriter, node: Node) -> None:
    writer.define(node, f"max(i, i * {writer.read(node.inputs[0], ['0'])})")


def _express_same(writer: ExpressionWriter, node: Node) -> None:
    writer.define(node, writer.read(node.inputs[0], writer.axes(node.name)))


register(
    "neighbours",
    pattern=Pattern.ROOT,
    infer=_infer_neighbours,
    evaluate=_evaluate_neighbours,
    express=_express_neighbours,
)
register(
    "last_marked",
    pattern=Pattern.ROOT,
    infer=_infer_last_marked,
    evaluate=_evaluate_last_marked,
    express=_express_last_marked,
)
# It changes no value. A model that has no table of positions says through it how long a sequence may be.
register(
    "limit_length",
    pattern=Pattern.ELEMENTWISE,
    infer=lambda node, inputs: floats(node, inputs, 1)[0],
    evaluate=lambda node, arrays, offsets: arrays[0],
    express=_express_same,
    longest=lambda node, types: node.attrs["longest"],
)
