"""Peers for linear. Rows are independent, so a peer may take the packed batch as one matrix, or in blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.operators import Linear
from ragtune.runtime.arrays import Array

_LAYOUTS = ("blocks", "packed", "loop", "sorted", "padded")


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.torch_linear import ACTIVATIONS, Product, TorchWeights

    operator: Linear = setting.operator
    weight = torch.from_numpy(setting.constants["weight"]).to(getattr(torch, setting.dtype))
    bias = torch.from_numpy(setting.constants["bias"]).to(weight.dtype) if operator.bias else None
    weights = TorchWeights(weight, bias, operator.activation)

    def dense(product: Callable[[int], Product], piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"]).flatten(0, 1).to(weight.dtype)
        return functools.partial(product(len(x)), x)

    def jagged(piece: Piece) -> Call:
        x = torch.nested.nested_tensor_from_jagged(
            torch.from_numpy(piece.arrays["x"][0]), torch.from_numpy(piece.offsets)
        )
        activate = ACTIVATIONS[operator.activation]
        return lambda: activate(torch.nn.functional.linear(x, weight, bias).values())

    yield Engine("oneDNN, fused, packed weights", _LAYOUTS, functools.partial(dense, weights.onednn))
    yield Engine("linear", _LAYOUTS, functools.partial(dense, weights.plain))
    yield Engine("MKL, packed weights", ("blocks", "packed"), functools.partial(dense, weights.mkl))
    yield Engine("linear", ("jagged",), jagged)


def numpy(setting: Setting) -> Iterator[Engine]:
    """BLAS packs the weights at each call, except in gemv. So these can win only on a few rows."""
    operator: Linear = setting.operator
    weight, bias = setting.constants["weight"], setting.constants.get("bias")

    def prepare(product: Callable[[Any], Any], piece: Piece) -> Call:
        x = piece.arrays["x"][0]
        return lambda: product(x) if bias is None else product(x) + bias

    if operator.activation == "none":
        yield Engine("matmul", ("packed",), functools.partial(prepare, lambda x: x @ weight.T))
        yield Engine("matmul, weights first", ("packed",), functools.partial(prepare, lambda x: (weight @ x.T).T))


def activation_nodes(activation: str) -> list[Any]:
    """From `y` to `out`. The session's optimiser fuses Relu into a Gemm, and Sigmoid and Mul into one step."""
    from measure.bench.peers.onnx_graph import node

    return {
        "none": [],
        "relu": [node("Relu", ["y"], ["out"])],
        "gelu": [node("Gelu", ["y"], ["out"])],
        "gelu_tanh": [node("Gelu", ["y"], ["out"], approximate="tanh")],
        "silu": [node("Sigmoid", ["y"], ["gate"]), node("Mul", ["y", "gate"], ["out"])],
    }[activation]


def onnx_engine(setting: Setting, name: str, nodes: list[Any], weights: Mapping[str, Array]) -> Engine:
    """The nodes make `out` from `x`."""
    from measure.bench.peers.onnx_graph import Graph

    operator: Linear = setting.operator
    graph = Graph(nodes, {"x": (np.float32, [None, operator.in_features])}, weights, setting.threads)

    def prepare(piece: Piece) -> Call:
        x = piece.arrays["x"].reshape(-1, operator.in_features)
        return graph.bind({"x": x}, (len(x), operator.out_features))

    return Engine(name, _LAYOUTS, prepare)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import node

    operator: Linear = setting.operator
    activation, bias = operator.activation, ["bias"] if operator.bias else []
    weights, tail = {**setting.constants, "weight": setting.constants["weight"].T}, activation_nodes(activation)
    yield onnx_engine(setting, "Gemm", [node("Gemm", ["x", "weight", *bias], ["y" if tail else "out"]), *tail], weights)
    if bias and activation in ("gelu", "gelu_tanh"):
        fused = "BiasGelu" if activation == "gelu" else "FastGelu"
        nodes = [node("MatMul", ["x", "weight"], ["y"]), node(fused, ["y", "bias"], ["out"], domain="com.microsoft")]
        yield onnx_engine(setting, f"MatMul and {fused}", nodes, weights)
