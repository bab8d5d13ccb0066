"""Operators that see where sequences start and end. An empty sequence pools to 0."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Node, TensorType, Type
from tuner.graph.operands import choice, floats, tensors
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter

_IDS = TensorType((TOKENS,), "int64")
_ENDS = {"first": 0, "last": -1}


def _infer_pool(node: Node, inputs: Sequence[Type]) -> Type:
    choice(node, "how", ("sum", "mean", "max", *_ENDS))
    (x,) = floats(node, inputs, 1)
    if x.rows != TOKENS:
        raise node.refusal(f"it pools tokens, not {x}")
    return TensorType((SEGMENTS, *x.sizes))


def _evaluate_pool(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    how, (x,) = node.attrs["how"], arrays
    result = np.zeros((len(offsets) - 1, *x.shape[1:]), x.dtype)
    for segment, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if stop > start:
            result[segment] = x[start:stop][_ENDS[how]] if how in _ENDS else getattr(np, how)(x[start:stop], axis=0)
    return result


def _express_pool(writer: ExpressionWriter, node: Node) -> None:
    how = node.attrs["how"]
    term = writer.read(node.inputs[0], writer.axes(node.name), row={"first": "0", "last": "len(i) - 1"}.get(how, ""))
    writer.define(node, term if how in _ENDS else f"{how}(i, {term})")


register("pool", pattern=Pattern.ANCHOR, infer=_infer_pool, evaluate=_evaluate_pool, express=_express_pool)
register(
    "lengths",
    pattern=Pattern.ELEMENTWISE,
    infer=lambda node, inputs: TensorType((SEGMENTS, 1)),
    evaluate=lambda node, arrays, offsets: np.diff(offsets).astype(np.float64)[:, None],
    express=lambda writer, node: writer.define(node, "1.0 * len(i)"),
)


def _infer_zero_if_empty(node: Node, inputs: Sequence[Type]) -> Type:
    (x,) = floats(node, inputs, 1)
    if x.rows != SEGMENTS:
        raise node.refusal(f"it takes a row for each sequence, not {x}")
    return x


def _express_zero_if_empty(writer: ExpressionWriter, node: Node) -> None:
    writer.define(node, f"where(len(i) > 0, {writer.read(node.inputs[0], writer.axes(node.name))}, 0.0)")


register(
    "zero_if_empty",
    pattern=Pattern.ELEMENTWISE,
    infer=_infer_zero_if_empty,
    evaluate=lambda node, arrays, offsets: np.where(np.diff(offsets) > 0, arrays[0].T, 0).T,
    express=_express_zero_if_empty,
)


def _infer_ids(node: Node, inputs: Sequence[Type]) -> Type:
    dtypes = ["int64"] if node.op == "zeros_unless_given" or "pad_id" in node.attrs else []
    if any(kind != _IDS for kind in tensors(node, inputs, *dtypes)):
        raise node.refusal(f"it takes {_IDS}, not {inputs[0]}")
    return _IDS


def _evaluate_positions(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    """With `pad_id`, RoBERTa's rule: a token with that id has it as its position too, and is not counted."""
    counted = arrays[0] != node.attrs["pad_id"] if arrays else np.ones(offsets[-1], bool)
    result = np.full(offsets[-1], node.attrs.get("pad_id", 0))
    for start, stop in itertools.pairwise(offsets):
        places = start + np.flatnonzero(counted[start:stop])
        result[places] = node.attrs.get("start", 0) + np.arange(len(places))
    return result


def _evaluate_default(node: Node, arrays: Sequence[Any], offsets: Array) -> Any:
    return np.zeros(offsets[-1], np.int64) if arrays[0] is None else arrays[0]


register("positions", pattern=Pattern.PRELUDE, infer=_infer_ids, evaluate=_evaluate_positions)
register("zeros_unless_given", pattern=Pattern.PRELUDE, infer=_infer_ids, evaluate=_evaluate_default)
