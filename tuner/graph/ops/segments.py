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
PLACES = TensorType((SEGMENTS, 1))
"""A token of each sequence, counted from its start."""
PICKS = ("first", "last", "at")
"""The ways to take one token's row. "at" has `PLACES` as a further input."""


def picked_place(pick: str, places: Array | None, segment: int, length: int) -> int:
    return {"first": 0, "last": length - 1}[pick] if places is None else int(places[segment, 0])


def place_term(writer: ExpressionWriter, pick: str, places: str | None, index: str) -> str:
    """`index` runs over the sequence's tokens."""
    return {"first": "0", "last": f"len({index}) - 1"}[pick] if places is None else f"int({writer.read(places, ['0'])})"


def _infer_pool(node: Node, inputs: Sequence[Type]) -> Type:
    choice(node, "how", ("sum", "mean", "max", *PICKS))
    x, *places = floats(node, inputs, 2 if node.attrs["how"] == "at" else 1)
    if x.rows != TOKENS:
        raise node.refusal(f"it pools tokens, not {x}")
    if places and places[0] != PLACES:
        raise node.refusal(f"the places to pool at must be {PLACES}, not {places[0]}")
    return TensorType((SEGMENTS, *x.sizes))


def _evaluate_pool(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    how, x, places = node.attrs["how"], arrays[0], next(iter(arrays[1:]), None)
    result = np.zeros((len(offsets) - 1, *x.shape[1:]), x.dtype)
    for segment, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if stop > start and how in PICKS:
            result[segment] = x[start + picked_place(how, places, segment, stop - start)]
        elif stop > start:
            result[segment] = getattr(np, how)(x[start:stop], axis=0)
    return result


def _express_pool(writer: ExpressionWriter, node: Node) -> None:
    how, axes = node.attrs["how"], writer.axes(node.name)
    row = place_term(writer, how, next(iter(node.inputs[1:]), None), "i") if how in PICKS else ""
    term = writer.read(node.inputs[0], axes, row=row)
    writer.define(node, term if row else f"{how}(i, {term})")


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
