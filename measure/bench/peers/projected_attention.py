"""Peers for examples/projected_attention.json, at any sizes: a transformer's whole multi-head attention module."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.attention import key_bias
from measure.bench.peers.engine import Call, Engine, Setting, spans
from ragtune.operators import Expression

_LAYOUTS = ("sorted", "loop", "padded")
_STATEMENTS = (
    *(f"{name}[i,f]=sum(e,x[i,e]*w{name}[f,e])+b{name}[f]" for name in "qkv"),
    "p[h,i,j]=softmax(j,sum(d,q[i,h*SIZE+d]*k[j,h*SIZE+d])/sqrt(SIZE))",
    "a[i,h,d]=sum(j,p[h,i,j]*v[j,h*SIZE+d])",
    "out[i,e]=sum(f,a[i,f//SIZE,f%SIZE]*wo[e,f])+bo[e]",
)


def computes(operator: Expression) -> bool:
    heads, size, width = (operator.dims.get(name) for name in "hdf")
    written = [re.sub(r"\s", "", statement) for statement in operator.compute]
    is_whole = isinstance(heads, int) and isinstance(size, int) and width == heads * size
    return is_whole and written == [statement.replace("SIZE", str(size)) for statement in _STATEMENTS]


def _joined(setting: Setting, prefix: str) -> Any:
    """The three projections as one, which every library runs faster."""
    return np.concatenate([setting.constants[prefix + name] for name in "qkv"])


def _scratch(setting: Setting) -> Any:
    dims = setting.operator.dims
    return lambda sequences, longest: 4 * sequences * longest * (3 * dims["h"] * longest + 4 * dims["f"])


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import linear, scaled_dot_product_attention

    heads, size = (setting.operator.dims[name] for name in "hd")
    weight, bias = (torch.from_numpy(_joined(setting, prefix)) for prefix in "wb")
    last = [torch.from_numpy(setting.constants[name]) for name in ("wo", "bo")]

    def project(x: Any) -> Any:
        """`[3, sequences, heads, length, size]`"""
        return linear(x, weight, bias).unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)

    def dense(piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"])
        mask = torch.from_numpy(key_bias(piece)) if piece.is_padded else None
        return lambda: linear(scaled_dot_product_attention(*project(x), mask).transpose(1, 2).flatten(2), *last)

    def packed(piece: Piece) -> Call:
        x, parts = (
            torch.from_numpy(piece.arrays["x"]),
            [part for part in spans(piece.offsets) if part.stop > part.start],
        )

        def call() -> Any:
            qkv = project(x)
            mixed = [scaled_dot_product_attention(*qkv[:, :, :, part]).transpose(1, 2) for part in parts]
            return linear(torch.cat(mixed, 1).flatten(2), *last)

        return call

    yield Engine("linear, and a loop of attention", ("packed",), packed)
    yield Engine("linear and scaled_dot_product_attention", _LAYOUTS, dense, _scratch(setting))


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, Kind, node

    dims = setting.operator.dims
    weights = {"w": _joined(setting, "w").T, "b": _joined(setting, "b"), "wo": setting.constants["wo"].T}
    nodes = [
        node("MatMul", ["x", "w"], ["qkv"]),
        node("Split", ["qkv"], list("qkv"), axis=2, num_outputs=3),
        node("MultiHeadAttention", [*"qkv", "b", "lengths"], ["a"], domain="com.microsoft", num_heads=dims["h"]),
        node("MatMul", ["a", "wo"], ["product"]),
        node("Add", ["product", "bo"], ["out"]),
    ]
    inputs: dict[str, Kind] = {"x": (np.float32, [None, None, dims["e"]]), "lengths": (np.int32, [None])}
    graph = Graph(nodes, inputs, {**weights, "bo": setting.constants["bo"]}, setting.threads)

    def prepare(piece: Piece) -> Call:
        x = piece.arrays["x"]
        return graph.bind({"x": x, "lengths": np.maximum(piece.lengths, 1).astype(np.int32)}, x.shape)

    yield Engine("MatMul and MultiHeadAttention", _LAYOUTS, prepare, _scratch(setting))
