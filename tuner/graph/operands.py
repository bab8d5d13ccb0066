"""Checks of a node's input types, which operators' `infer` functions share."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.graph.ir import SEGMENTS, TOKENS, Node, TensorType, Type


def tensors(node: Node, inputs: Sequence[Type], *dtypes: str) -> list[TensorType]:
    """The inputs, which must be as many packed tensors as there are dtypes."""
    if len(inputs) != len(dtypes):
        raise node.refusal(f"it takes {len(dtypes)} inputs, not {len(inputs)}")
    found = []
    for kind, dtype in zip(inputs, dtypes, strict=True):
        if not isinstance(kind, TensorType) or kind.dtype != dtype:
            raise node.refusal(f"it takes a tensor of {dtype}, not {kind}")
        if kind.rows not in (TOKENS, SEGMENTS, None) or kind != kind.with_sizes(kind.sizes):
            raise node.refusal(f"it takes packed tokens, not the padded {kind}")
        found.append(kind)
    return found


def floats(node: Node, inputs: Sequence[Type], count: int) -> list[TensorType]:
    return tensors(node, inputs, *["float32"] * count)


def fixed_axis(node: Node, kind: TensorType, axis: int) -> int:
    """An axis of the whole shape, as a place among the fixed sizes."""
    rank = len(kind.shape)
    if not -rank <= axis < rank or (kind.rows and axis % rank == 0):
        raise node.refusal(f"axis {axis} is not one of the fixed axes of {kind}")
    return axis % rank - 1 if kind.rows else axis % rank


def head_size(node: Node, kind: TensorType) -> int:
    """Of a tensor that holds the node's `heads` side by side."""
    heads: int = node.attrs["heads"]
    if not kind.rows or len(kind.sizes) != 1 or heads < 1 or kind.sizes[0] % heads:
        raise node.refusal(f"{kind} is not {heads} heads side by side")
    return kind.sizes[0] // heads


def choice(node: Node, name: str, choices: Sequence[str]) -> None:
    if node.attrs.get(name) not in choices:
        raise node.refusal(f"{name} must be one of {', '.join(choices)}, not {node.attrs.get(name)!r}")
