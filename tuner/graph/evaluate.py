"""Running a graph in NumPy: the reference for compiled models, and what constant folding computes with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ragtune.runtime.arrays import Array
from tuner.graph.ir import SEGMENTS, TOKENS, Graph, Node, TensorType, Type
from tuner.graph.registry import Pattern, attribute, find

Observer = Callable[[Node, list[Any], Any], None]
"""It is shown each node, its operands and its result."""


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Any],
    offsets: ArrayLike,
    observe: Observer | None = None,
    floats: DTypeLike = np.float64,
) -> dict[str, Array]:
    """The outputs by name. A tuple input is a tuple of arrays."""
    bounds = np.asarray(offsets, np.int64)
    values: dict[str, Any] = {**graph.parameters, **dict.fromkeys(graph.inputs), **inputs}
    last_readers = graph.last_readers()
    for node in graph.nodes:
        operands = [values[name] for name in node.inputs]
        values[node.name] = evaluate_node(node, operands, graph.types, bounds, floats)
        if observe:
            observe(node, operands, values[node.name])
        for name in set(node.inputs):
            if last_readers[name] == node.name and name != graph.result:
                del values[name]
    return dict(zip(graph.outputs, _flat(values[graph.result]), strict=True))


def evaluate_node(
    node: Node, operands: Sequence[Any], types: Mapping[str, Type], offsets: Array, floats: DTypeLike = np.float64
) -> Any:
    arrays = [_as_floats(operand, floats) for operand in operands]
    if find(node.op, "pattern") is Pattern.ELEMENTWISE:
        pairs = zip(arrays, node.inputs, strict=True)
        arrays = [_aligned(array, types[name], types[node.name], offsets) for array, name in pairs]
    with np.errstate(all="ignore"):
        result = attribute(node, "evaluate")(node, arrays, offsets)
    kind = types.get(node.name)
    return np.reshape(result, kind.sizes) if isinstance(kind, TensorType) and kind.shape == kind.sizes else result


def _as_floats(operand: Any, floats: DTypeLike) -> Any:
    if operand is None or isinstance(operand, tuple):
        return operand
    array = np.asarray(operand)
    return array if array.dtype.kind in "biu" else array.astype(floats, copy=False)


def _aligned(array: Array, kind: Type, result: Type, offsets: Array) -> Array:
    """Rows meet rows, and the fixed axes broadcast from the last."""
    assert isinstance(kind, TensorType) and isinstance(result, TensorType)
    if (kind.rows, result.rows) == (SEGMENTS, TOKENS):
        array = np.repeat(array, np.diff(offsets), axis=0)
    missing = len(result.shape) - len(kind.shape) if kind.rows else 0
    return np.expand_dims(array, tuple(range(1, 1 + missing)))


def _flat(value: Any) -> list[Array]:
    return [leaf for inner in value for leaf in _flat(inner)] if isinstance(value, tuple) else [value]
