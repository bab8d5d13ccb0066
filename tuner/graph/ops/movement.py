"""Operators that only move elements. All but `gather` act on the fixed axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arrays import Array
from tuner.graph.ir import Node, TensorType, TupleType, Type
from tuner.graph.operands import fixed_axis, floats, tensors
from tuner.graph.registry import Pattern, register
from tuner.graph.writer import ExpressionWriter


def _infer_gather(node: Node, inputs: Sequence[Type]) -> Type:
    table, ids = tensors(node, inputs, "float32", "int64")
    if table.rows or not table.sizes:
        raise node.refusal(f"the table must be a constant, not {table}")
    return TensorType((*ids.shape, *table.sizes[1:]))


def _express_gather(writer: ExpressionWriter, node: Node) -> None:
    table, ids = node.inputs
    axes, rank = writer.axes(node.name), len(writer.type(ids).sizes)
    row = writer.read(ids, axes[:rank], index_into=writer.axes(table)[0])
    writer.define(node, writer.read(table, [row, *axes[rank:]]))


register(
    "gather",
    pattern=Pattern.INJECTIVE,
    infer=_infer_gather,
    evaluate=lambda node, arrays, offsets: arrays[0][arrays[1]],
    express=_express_gather,
)


def _infer_reshape(node: Node, inputs: Sequence[Type]) -> Type:
    (x,), sizes = floats(node, inputs, 1), tuple(node.attrs["sizes"])
    if min(sizes, default=1) < 1 or math.prod(sizes) != math.prod(x.sizes):
        raise node.refusal(f"the fixed axes of {x} cannot become {list(sizes)}")
    return x.with_sizes(sizes)


def _evaluate_reshape(node: Node, arrays: Sequence[Array], offsets: Array) -> Array:
    """The evaluator takes the axis of rows off a constant, which has none."""
    return arrays[0].reshape(arrays[0].size // math.prod(node.attrs["sizes"]), *node.attrs["sizes"])


def _express_reshape(writer: ExpressionWriter, node: Node) -> None:
    new, old = writer.type(node.name).sizes, writer.type(node.inputs[0]).sizes
    strided = [(axis, math.prod(new[at + 1 :])) for at, axis in enumerate(writer.axes(node.name)) if new[at] > 1]
    place = " + ".join(axis if stride == 1 else f"{axis} * {stride}" for axis, stride in strided)
    subscripts = []
    for at, size in enumerate(old):
        stride = math.prod(old[at + 1 :])
        subscript = place if stride == 1 else f"({place}) // {stride}"
        if math.prod(old[:at]) > 1:
            subscript = f"({subscript}) % {size}"
        subscripts.append("0" if size == 1 else subscript)
    writer.define(node, writer.read(node.inputs[0], subscripts))


register("reshape", pattern=Pattern.VIEW, infer=_infer_reshape, evaluate=_evaluate_reshape, express=_express_reshape)


def _infer_slice(node: Node, inputs: Sequence[Type]) -> Type:
    (x,), start, stop = floats(node, inputs, 1), node.attrs["start"], node.attrs["stop"]
    axis = fixed_axis(node, x, node.attrs["axis"])
    if not 0 <= start < stop <= x.sizes[axis]:
        raise node.refusal(f"{start}:{stop} is empty, or outside axis {node.attrs['axis']} of {x}")
    return x.with_sizes((*x.sizes[:axis], stop - start, *x.sizes[axis + 1 :]))


def _evaluate_slice(node: Node, arrays: Sequence[Array], offsets: Array) -> Any:
    return arrays[0].take(range(node.attrs["start"], node.attrs["stop"]), node.attrs["axis"])


def _express_slice(writer: ExpressionWriter, node: Node) -> None:
    axes = writer.axes(node.name)
    axes[fixed_axis(node, writer.type(node.name), node.attrs["axis"])] += f" + {node.attrs['start']}"
    writer.define(node, writer.read(node.inputs[0], axes))


register("slice", pattern=Pattern.VIEW, infer=_infer_slice, evaluate=_evaluate_slice, express=_express_slice)


def _fixed_order(node: Node, x: TensorType) -> list[int]:
    order = list(node.attrs["order"])
    if sorted(order) != list(range(len(x.shape))) or (x.rows and order[0] != 0):
        raise node.refusal(f"{order} is not an order of the axes of {x} that keeps its rows first")
    return [axis - 1 for axis in order[1:]] if x.rows else order


def _infer_transpose(node: Node, inputs: Sequence[Type]) -> Type:
    (x,) = floats(node, inputs, 1)
    return x.with_sizes([x.sizes[axis] for axis in _fixed_order(node, x)])


def _express_transpose(writer: ExpressionWriter, node: Node) -> None:
    axes, order = writer.axes(node.name), _fixed_order(node, writer.type(node.name))
    writer.define(node, writer.read(node.inputs[0], [axes[order.index(axis)] for axis in range(len(axes))]))


register(
    "transpose",
    pattern=Pattern.VIEW,
    infer=_infer_transpose,
    evaluate=lambda node, arrays, offsets: arrays[0].transpose(node.attrs["order"]),
    express=_express_transpose,
)


def _infer_concatenate(node: Node, inputs: Sequence[Type]) -> Type:
    if len(inputs) != 1 or not isinstance(inputs[0], TupleType) or not inputs[0].fields:
        raise node.refusal("it takes one tuple of tensors")
    parts = floats(node, inputs[0].fields, len(inputs[0].fields))
    axis = fixed_axis(node, parts[0], node.attrs["axis"])
    if len({(part.rows, len(part.sizes), part.sizes[:axis], part.sizes[axis + 1 :]) for part in parts}) > 1:
        raise node.refusal(f"{inputs[0]} differ in more than axis {node.attrs['axis']}")
    sizes = parts[0].sizes
    return parts[0].with_sizes((*sizes[:axis], sum(part.sizes[axis] for part in parts), *sizes[axis + 1 :]))


def _express_concatenate(writer: ExpressionWriter, node: Node) -> None:
    axes, kind = writer.axes(node.name), writer.type(node.name)
    axis = fixed_axis(node, kind, node.attrs["axis"])
    term, stop = "", kind.sizes[axis]
    for part in reversed(list(writer.body.leaves(node.inputs[0]))):
        start = stop - writer.type(part).sizes[axis]
        read = writer.read(part, [*axes[:axis], f"{axes[axis]} - {start}", *axes[axis + 1 :]])
        term = f"where({axes[axis]} < {stop}, {read}, {term})" if term else read
        stop = start
    writer.define(node, term)


register(
    "concatenate",
    pattern=Pattern.INJECTIVE,
    infer=_infer_concatenate,
    evaluate=lambda node, arrays, offsets: np.concatenate(arrays[0], node.attrs["axis"]),
    express=_express_concatenate,
)
