"""Peers for linear and grouped_matmul on int8 and int4 weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from measure.bench.layouts import Piece
from measure.bench.peers import grouped_matmul, linear
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.stored_weights import (
    BITS,
    accuracy_levels,
    block_scales,
    block_size,
    on_expanded_weights,
    unsigned_bytes,
)
from ragtune.errors import RagtuneError
from ragtune.operators import GroupedMatmul, Linear
from ragtune.runtime.arrays import Array

_Product = Callable[[Any], Any]
_MOST_FLOAT32_WORK = 2e8
"""PyTorch's kernels for stored integers are quick only in bfloat16. In float32, more multiply-adds take seconds."""


def _matrices(setting: Setting) -> list[tuple[Array, Array]]:
    """Each group's weight and scales. A linear has one."""
    weight, scales = setting.constants["weight"], setting.constants["scales"]
    return list(zip(weight, scales, strict=True)) if weight.ndim == 3 else [(weight, scales)]


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.torch_linear import ACTIVATIONS

    operator: Linear | GroupedMatmul = setting.operator
    dtype, block, is_linear = getattr(torch, setting.dtype), block_size(operator), isinstance(operator, Linear)
    bias = torch.from_numpy(setting.constants["bias"]).to(dtype) if "bias" in setting.constants else None
    activate = ACTIVATIONS[operator.activation if isinstance(operator, Linear) else "none"]

    def int4(weight: Array, scales: Array) -> _Product:
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(weight).int() + 8, 1)
        by_block = torch.from_numpy(block_scales(operator, scales)).T.to(dtype)
        with_zeros = torch.stack([by_block, torch.zeros_like(by_block)], 2).contiguous()
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, block, with_zeros)

    def int8(weight: Array, scales: Array) -> _Product:
        stored, by_row = torch.from_numpy(weight), torch.from_numpy(scales[:, 0]).to(dtype)
        return lambda x: torch._weight_int8pack_mm(x, stored, by_row)

    def engine(name: str, make: Callable[[Array, Array], _Product]) -> Engine:
        product_of = functools.cache(lambda group: make(*_matrices(setting)[group]))

        def prepare(piece: Piece) -> Call:
            x = torch.from_numpy(piece.arrays["x"][0]).to(dtype)
            if dtype == torch.float32 and x.numel() * operator.out_features > _MOST_FLOAT32_WORK:
                raise RagtuneError("in float32 it is too slow for so many rows")
            product = product_of(0 if is_linear else piece.segments[0])
            return lambda: activate(product(x) if bias is None else product(x).add_(bias))

        return Engine(name, ("packed" if is_linear else "loop",), prepare)

    if operator.weights == "int4" and block >= 32 and operator.out_features % 16 == 0:
        yield engine("weight_int4pack_mm", int4)
    if operator.group_size == operator.in_features and operator.in_features % 16 == 0:
        yield engine("weight_int8pack_mm", int8)
    yield from on_expanded_weights(linear.pytorch if is_linear else grouped_matmul.pytorch, setting)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    is_linear = isinstance(setting.operator, Linear)
    for level, ending in accuracy_levels(setting.operator).items():
        yield (_one_product if is_linear else _a_product_each)(setting, level, f"MatMulNBits {ending}")
    yield from on_expanded_weights(linear.onnxruntime if is_linear else grouped_matmul.onnxruntime, setting)


def _products(setting: Setting, level: int, ends: list[tuple[str, str]]) -> tuple[list[Any], dict[str, Array]]:
    """A node for each matrix, between the input and the output that `ends` names, and their weights."""
    from measure.bench.peers.onnx_graph import node

    operator = setting.operator
    bits, block = BITS[operator.weights], block_size(operator)
    sizes = {"K": operator.in_features, "N": operator.out_features, "bits": bits, "block_size": block}
    nodes, weights = [], {name: each for name, each in setting.constants.items() if name == "bias"}
    bias = ["", "", "bias"] if weights else []
    for (x, y), (weight, scales) in zip(ends, _matrices(setting), strict=True):
        weights[f"{x}_weight"] = unsigned_bytes(weight, bits).reshape(len(weight), -1, block * bits // 8)
        weights[f"{x}_scales"] = block_scales(operator, scales)
        inputs = [x, f"{x}_weight", f"{x}_scales", *bias]
        nodes.append(node("MatMulNBits", inputs, [y], domain="com.microsoft", accuracy_level=level, **sizes))
    return nodes, weights


def _one_product(setting: Setting, level: int, name: str) -> Engine:
    tail = linear.activation_nodes(setting.operator.activation)
    nodes, weights = _products(setting, level, [("x", "y" if tail else "out")])
    # Each call unpacks the weights, so one call is likely best.
    return replace(linear.onnx_engine(setting, name, [*nodes, *tail], weights), layouts=("packed", "blocks"))


def _a_product_each(setting: Setting, level: int, name: str) -> Engine:
    nodes, weights = _products(setting, level, [(f"x{at}", f"out{at}") for at in range(setting.operator.groups)])
    return grouped_matmul.onnx_loop(setting, f"a loop in one graph of {name}", nodes, weights)
