"""Reductions and normalisations: over features as they are, and over a sequence only if its padding is masked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tuner.graph.ir import Node
from tuner.graph.padding import scores
from tuner.graph.padding.layout import BATCH, SEQUENCE, Run, features, is_fixed
from tuner.graph.padding.packer import GraphPacker, rule
from tuner.graph.padding.rules.arithmetic import binary, unary
from tuner.graph.padding.rules.movement import axis_of, integers
from tuner.graph.padding.values import HIDDEN, FeatureValue, Known, Packed, PaddedValue, Scores, Unpackable, tokens


def _on_rows(packer: GraphPacker, x: Packed, places: list[int], write: Callable[[str], str], *, keeps: bool) -> Packed:
    """Apply an operator on the last axis to these axes' features, which are gone after it unless it `keeps` them."""
    order = [*(place for place in range(x.layout.rank) if place not in places), *places]
    turned = replace(x, layout=x.layout.permuted(order))
    width = features(x.layout.permuted(places).factors)
    name, layout = write(packer.out.as_rows(packer.row(turned), width)), x.layout
    if not keeps:
        for place in places:
            layout = layout.with_axis(place, tuple(each for each in layout.axes[place] if not isinstance(each, Run)))
    return packer.packed_in_order(layout, order, name)


def _is_neutral(fill: float | None, how: str) -> bool:
    """Whether padding that holds this number leaves the reduction as it is."""
    if fill is None or how == "mean":
        return False
    return {"sum": fill == 0, "max": fill <= HIDDEN, "min": fill >= -HIDDEN}[how]


def reduce(packer: GraphPacker, how: str, x: PaddedValue, axes: Iterable[int]) -> Packed:
    """The axes stay, with size 1."""
    x = tokens(x)
    places = sorted({axis_of(x, axis) for axis in axes})
    reduced, out, fill = x.layout.permuted(places), packer.out, x.fill
    if BATCH in reduced:
        raise Unpackable("it reduces over the batch, which mixes different sequences")
    if reduced.width > 1:
        x = _on_rows(packer, x, places, lambda rows: out.add("reduce", rows, how=how), keeps=False)
        x = replace(x, fill=fill * reduced.width if fill and how == "sum" else fill)
    if SEQUENCE not in reduced:
        return x
    if not _is_neutral(fill, how) and not packer.convention.never_padded:
        raise Unpackable(
            f"it takes the {how} over padded positions too, so padding would change its result; "
            + ("sum the masked tokens and divide by the mask's sum" if how == "mean" else "mask them first")
        )
    name = packer.row(x)
    if how == "min":
        name = out.add("negative", out.add("pool", out.add("negative", name), how="max"))
    else:
        name = out.add("pool", name, how=how)
    pooled = x.layout.with_axes(() if at in places else axis for at, axis in enumerate(x.layout.axes))
    return packer.packed(pooled, name)


def without(x: Packed, axes: Iterable[int]) -> Packed:
    places = {axis_of(x, axis) for axis in axes}
    return replace(x, layout=x.layout.permuted(place for place in range(x.layout.rank) if place not in places))


def _norm(packer: GraphPacker, x: PaddedValue, axes: list[int], order: int) -> Packed:
    if order == 1:
        return reduce(packer, "sum", unary(packer, "abs", x), axes)
    return unary(packer, "sqrt", reduce(packer, "sum", binary(packer, "multiply", x, x), axes))


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSumSquare", "ReduceL1", "ReduceL2")
def _reduce(packer: GraphPacker, node: Node, x: PaddedValue, given: PaddedValue | None = None) -> PaddedValue:
    how, axes = node.op.removeprefix("onnx.Reduce").lower(), integers(packer, node, "axes", given)
    axes = axes or ([] if node.attrs.get("noop_with_empty_axes") else list(range(tokens(x).layout.rank)))
    if how in ("l1", "l2"):
        result = _norm(packer, x, axes, int(how[1]))
    elif how == "sumsquare":
        result = reduce(packer, "sum", binary(packer, "multiply", x, x), axes)
    else:
        result = reduce(packer, how, x, axes)
    return result if node.attrs.get("keepdims", 1) else without(result, axes)


@rule("LpNormalization")
def _normalise(packer: GraphPacker, node: Node, x: PaddedValue) -> PaddedValue:
    order = node.attrs.get("p", 2)
    if order not in (1, 2):
        raise Unpackable(f"its p must be 1 or 2, not {order}")
    norm = _norm(packer, x, [node.attrs.get("axis", -1)], order)
    return binary(packer, "divide", x, binary(packer, "maximum", norm, float(np.finfo(np.float32).tiny)))


@rule("Softmax", "LogSoftmax")
def _softmax(packer: GraphPacker, node: Node, x: FeatureValue) -> PaddedValue:
    is_old, is_log = node.attrs["opset"] < 13, node.op == "onnx.LogSoftmax"
    first = axis_of(x, node.attrs.get("axis", 1 if is_old else -1))
    places = list(range(first, x.layout.rank if is_old else first + 1))
    if isinstance(x, Scores) and not is_log:
        return scores.softmax(packer, x, x.layout.permuted(places).factors)
    x = tokens(x)
    if not is_log and all(is_fixed(x.layout.axes[place]) for place in places):
        return _on_rows(packer, x, places, lambda rows: packer.out.add("softmax", rows), keeps=True)
    shifted = binary(packer, "subtract", x, reduce(packer, "max", x, places))
    weights = unary(packer, "exp", shifted)
    total = reduce(packer, "sum", weights, places)
    if is_log:
        return binary(packer, "subtract", shifted, unary(packer, "log", total))
    return binary(packer, "divide", weights, total)


@rule("LayerNormalization")
def _layer_norm(
    packer: GraphPacker, node: Node, x: PaddedValue, weight: PaddedValue, bias: PaddedValue | None = None
) -> PaddedValue:
    x, out = tokens(x), packer.out
    places = list(range(axis_of(x, node.attrs.get("axis", -1)), x.layout.rank))
    if not all(is_fixed(x.layout.axes[place]) for place in places):
        raise Unpackable("it normalises over padded positions too, so padding would change its result")
    sizes, eps = [features(x.layout.axes[place]) for place in places], node.attrs.get("epsilon", 1e-5)
    arrays = (packer.constant(each, "weight and bias") for each in (weight, bias or Known.of(0.0)))
    names = [out.constant(np.broadcast_to(array, sizes).flatten(), "norm") for array in arrays]
    return _on_rows(packer, x, places, lambda rows: out.add("layer_norm", rows, *names, eps=eps), keeps=True)
