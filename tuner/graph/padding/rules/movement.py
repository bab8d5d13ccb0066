"""Operators that only move elements. Most change a value's layout, and write nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node, TupleType
from tuner.graph.padding.batches import PaddedBatch
from tuner.graph.padding.layout import BATCH, SEQUENCE, PaddedLayout, Run, features, fixed_axis, is_fixed, outline
from tuner.graph.padding.lifting import broadcast, common_layout, lift
from tuner.graph.padding.packer import GraphPacker, reason_of, rule
from tuner.graph.padding.values import (
    DEPENDS_ON_FEATURES,
    MIXES,
    FeatureValue,
    Known,
    Packed,
    PaddedValue,
    Unpackable,
    placeholder,
    tokens,
)
from tuner.graph.registry import attribute


def axis_of(x: FeatureValue, axis: int) -> int:
    return range(x.layout.rank)[axis]


def integers(packer: GraphPacker, node: Node, name: str, operand: PaddedValue | None) -> list[int] | None:
    """A setting that older opsets keep in an attribute, and newer ones in an input."""
    return node.attrs.get(name) if operand is None else packer.constant(operand, name).ravel().tolist()


def _settings(*operands: PaddedValue | None) -> list[Known]:
    if not all(each is None or isinstance(each, Known) for each in operands):
        raise Unpackable(DEPENDS_ON_FEATURES)
    return [each for each in operands if isinstance(each, Known)]


def _on(node: Node, array: Array, settings: Sequence[Known], batch: PaddedBatch) -> Any:
    """The node's result if its first operand were this array."""
    operands = [array, *(each.on(batch) for each in settings)]
    try:
        return attribute(node, "evaluate")(node, operands, None)
    except Exception as error:  # ONNX's reference raises whatever NumPy does.
        raise Unpackable(
            f"it fails on {len(batch.lengths)} sequences of {batch.width}, so the export may have kept the sizes of "
            f"its example: {reason_of(error)}"
        ) from None


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(packer: GraphPacker, node: Node, x: PaddedValue, *operands: PaddedValue | None) -> PaddedValue:
    x = x if isinstance(x, FeatureValue) else tokens(x)
    settings = _settings(*operands)
    batches, layout = packer.batches.short, x.layout
    try:
        shapes = [_on(node, placeholder(layout.shape(b)), settings, b).shape for b in batches]
    except Unpackable:
        packer.example_sizes = [size for each in settings for size in packer.example(each).ravel().tolist() if size > 0]
        raise
    if (new := layout.reshaped(shapes, batches)) is None and isinstance(x, Packed):
        x = packer.dense(x)
        new = x.layout.reshaped(shapes, batches)
    if new is None:
        raise Unpackable(MIXES)
    return replace(x, layout=new)


@rule("Transpose")
def _transpose(packer: GraphPacker, node: Node, x: FeatureValue) -> PaddedValue:
    places = list(range(x.layout.rank))
    if sorted(order := node.attrs.get("perm", places[::-1])) != places:
        raise Unpackable(f"{order} is not an order of its {len(places)} axes")
    return replace(x, layout=x.layout.permuted(order))


@rule("Expand", "Tile")
def _expand(packer: GraphPacker, node: Node, x: PaddedValue, sizes: PaddedValue) -> PaddedValue:
    shape = _settings(sizes)[0].then(lambda shape: placeholder(tuple(shape)))
    x = tokens(x)
    if node.op == "onnx.Tile":
        for batch in packer.batches.short:
            if any(axis and count != 1 for axis, count in zip(x.layout.axes, shape.on(batch).shape, strict=True)):
                raise Unpackable("only an axis of size 1 can be repeated")
    layout = common_layout(packer, [x, shape])
    for batch in packer.batches.short:
        layout.arrange(shape.on(batch), batch)
    return broadcast(packer, x, layout)


def take(packer: GraphPacker, x: Packed, place: int, indices: Sequence[int]) -> Packed:
    """Some of the features along a fixed axis."""
    size = features(x.layout.axes[place])
    chosen = np.arange(size)[list(indices)]
    if not len(chosen):
        raise Unpackable("its result is empty")
    if len(x.layout.axes[place]) > 1:
        x = packer.dense(x)
    stride = next((run.stride for run in x.layout.axes[place] if isinstance(run, Run)), 0)
    if len(steps := set(np.diff(chosen).tolist())) <= 1:
        axis = tuple(Run(len(chosen), stride * step) for step in steps)
        offset = x.layout.offset + stride * int(chosen[0])
        return replace(x, layout=replace(x.layout.with_axis(place, axis), offset=offset))
    columns = x.layout.columns().reshape([features(axis) for axis in x.layout.axes]).take(chosen, place)
    layout = x.layout.with_axis(place, fixed_axis(len(chosen)))
    return packer.packed(layout, packer.out.pick(x.name, columns.ravel()), x.fill)


@rule("Split")
def _split(
    packer: GraphPacker, node: Node, x: PaddedValue, sizes: PaddedValue | None = None
) -> tuple[PaddedValue, ...]:
    x, kind = tokens(x), node.attrs["type"]
    assert isinstance(kind, TupleType)
    place = axis_of(x, node.attrs.get("axis", 0))
    if not is_fixed(x.layout.axes[place]):
        raise Unpackable(MIXES)
    size, count = features(x.layout.axes[place]), len(kind.fields)
    ends = np.cumsum([0, *(integers(packer, node, "split", sizes) or [math.ceil(size / count)] * count)]).tolist()
    layout = x.layout
    nothing = Known(lambda batch: np.zeros(layout.shape(batch), np.float32)[(slice(None),) * place + (slice(0),)])
    parts = (range(size)[ends[at] : ends[at + 1]] for at in range(count))
    return tuple(take(packer, x, place, part) if part else nothing for part in parts)


@rule("Slice")
def _slice(packer: GraphPacker, node: Node, x: PaddedValue, *operands: PaddedValue | None) -> PaddedValue:
    settings, result = _settings(*operands), tokens(x)
    layout, given = result.layout, dict(zip(("starts", "ends", "axes", "steps"), operands, strict=False))

    def kept(batch: PaddedBatch) -> list[range]:
        found = dict(node.attrs)
        found |= {name: each.on(batch).tolist() for name, each in given.items() if isinstance(each, Known)}
        ranges = [range(size) for size in layout.shape(batch)]
        for at, (start, end) in enumerate(zip(found["starts"], found["ends"], strict=True)):
            place = found["axes"][at] if "axes" in found else at
            step = found["steps"][at] if "steps" in found else 1
            ranges[place] = ranges[place][start:end:step]
        return ranges

    by_batch = packer.batches.each(kept)
    for place, (axis, ranges) in enumerate(zip(layout.axes, zip(*by_batch, strict=True), strict=True)):
        if all(own == range(layout.shape(batch)[place]) for own, batch in zip(ranges, packer.batches.all, strict=True)):
            continue
        if axis == (SEQUENCE,) and set(ranges) == {range(1)}:
            result = _first_token(packer, result, place)
        elif is_fixed(axis) and len(set(ranges)) == 1:
            result = take(packer, result, place, ranges[0])
        else:
            return _one_token(packer, node, tokens(x), settings)
    return result


def _first_token(packer: GraphPacker, x: Packed, place: int) -> Packed:
    return packer.packed(x.layout.with_axis(place, ()), packer.out.add("pool", packer.row(x), how="first"))


@rule("Gather")
def _gather(packer: GraphPacker, node: Node, x: PaddedValue, indices: PaddedValue) -> PaddedValue:
    x, settings = tokens(x), _settings(indices)
    place, chosen = axis_of(x, node.attrs.get("axis", 0)), packer.constant_or_none(indices)
    if chosen is not None and x.layout.axes[place] == (SEQUENCE,) and not chosen.any():
        x = _first_token(packer, x, place)
    if chosen is None or not is_fixed(x.layout.axes[place]):
        return _one_token(packer, node, x, settings)
    x = take(packer, x, place, chosen.ravel().tolist())
    if chosen.ndim > 1:
        x = packer.dense(x)
    new = [x.layout.axes[place]] if chosen.ndim == 1 else [fixed_axis(size) for size in chosen.shape]
    layout = x.layout.with_axes((*x.layout.axes[:place], *new, *x.layout.axes[place + 1 :]))
    return replace(x, layout=PaddedLayout.dense(layout.axes) if chosen.ndim > 1 else layout)


@rule("GatherElements", "GatherND")
def _gather_any(packer: GraphPacker, node: Node, x: PaddedValue, indices: PaddedValue) -> PaddedValue:
    return _one_token(packer, node, tokens(x), _settings(indices))


def _one_token(packer: GraphPacker, node: Node, x: Packed, settings: Sequence[Known]) -> Packed:
    """Each sequence's first or last token, however it is picked: the node is run on a tensor of its own indices."""
    batches, layout = packer.batches.short, x.layout
    if SEQUENCE not in layout or (packer.batch_axis and BATCH not in layout):
        raise Unpackable(MIXES)
    picked = []
    for batch in batches:
        places = np.arange(np.prod(layout.shape(batch))).reshape(layout.shape(batch))
        order = np.argsort(layout.arrange(places, batch), axis=None).reshape(places.shape)
        picked.append(_on(node, order, settings, batch))
    width = picked[0].size // len(batches[0].lengths)
    new = PaddedLayout((packer.batch_axis, fixed_axis(width))).reshaped([each.shape for each in picked], batches)

    def columns(how: str, batch: PaddedBatch, chosen: Array) -> Any:
        """Where each sequence's chosen elements lie, counted from the start of its first or last token."""
        token = np.arange(len(batch.lengths)) * batch.width + (0 if how == "first" else batch.lengths - 1)
        return chosen.reshape(len(token), width) - token[:, None] * layout.width

    if new and width:
        for how in ("first", "last"):
            found = np.concatenate([columns(how, *pair) for pair in zip(batches, picked, strict=True)])
            if (found == found[0]).all() and found.min() >= 0 and found.max() < layout.width:
                return packer.packed(new, packer.out.pick(packer.out.add("pool", packer.row(x), how=how), found[0]))
    raise Unpackable("of a sequence's tokens, only the first or the last real one can be picked; others may be padding")


@rule("Concat")
def _concat(packer: GraphPacker, node: Node, *parts: PaddedValue) -> PaddedValue:
    parts = tuple(each for each in parts if not isinstance(each, Known) or packer.example(each).size)
    laid = [tokens(each) for each in parts if not isinstance(each, Known)]
    place, out = axis_of(laid[0], node.attrs["axis"]), packer.out
    frames = {tuple(map(outline, each.layout.with_axis(place, ()).axes)) for each in laid}
    if len(parts) == 1:
        return laid[0]
    if len(frames) > 1 or not all(is_fixed(each.layout.axes[place]) for each in laid):
        raise Unpackable("it joins along the sequence or the batch, which would move tokens")
    frame, names, total = PaddedLayout(frames.pop()), [], 0
    outer = features(PaddedLayout(frame.axes[:place]).factors)
    for part in parts:
        if isinstance(part, Known):
            layout = frame.with_axis(place, fixed_axis(packer.example(part).shape[place]))
            part = packer.packed(layout, lift(packer, part, layout)[0])
        names.append(out.as_rows(packer.row(tokens(part)), part.layout.width // outer))
        total += features(part.layout.axes[place])
    fills = {each.fill if isinstance(each, Packed) else None for each in parts}
    joined = out.add("concatenate", out.add("tuple", *names), axis=-1)
    return packer.packed(frame.with_axis(place, fixed_axis(total)), joined, fills.pop() if len(fills) == 1 else None)
