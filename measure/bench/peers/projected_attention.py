"""Peers for a transformer's whole multi-head attention module, as in examples/projected_attention.json."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.attention import key_bias
from measure.bench.peers.engine import Call, Engine, Setting, spans
from measure.bench.peers.patterns import SIZE, Pattern

_LAYOUTS = ("sorted", "loop", "padded")
PATTERNS = [
    Pattern(
        {"i": "offsets", "j": "offsets", **dict.fromkeys("hdef", SIZE)},
        {"x": ["i", "e"], "wo": ["e", "f"], "bo": ["e"], "scale": []}
        | {f"w{name}": ["f", "e"] for name in "qkv"}
        | {f"b{name}": ["f"] for name in "qkv"},
        [
            *(f"{name}[i,f] = sum(e, x[i,e] * w{name}[f,e]) + b{name}[f]" for name in "qkv"),
            "p[h,i,j] = softmax(j, sum(d, q[i,h*len(d)+d] * k[j,h*len(d)+d]) * scale)",
            "a[i,h,d] = sum(j, p[h,i,j] * v[j,h*len(d)+d])",
            "out[i,e] = sum(f, a[i,f//len(d),f%len(d)] * wo[e,f]) + bo[e]",
        ],
        condition=lambda found: found.size("f") == found.size("h") * found.size("d"),
    )
]


def _joined(setting: Setting, prefix: str) -> Any:
    """The three projections as one, which every library runs faster."""
    return np.concatenate([setting.constants[prefix + name] for name in "qkv"])


def _scratch(setting: Setting) -> Any:
    size = setting.found.size
    return lambda sequences, longest: 4 * sequences * longest * (3 * size("h") * longest + 4 * size("f"))


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import linear, scaled_dot_product_attention

    heads, size = map(setting.found.size, "hd")
    attend = functools.partial(scaled_dot_product_attention, scale=setting.found.numbers["scale"])
    weight, bias = (torch.from_numpy(_joined(setting, prefix)) for prefix in "wb")
    last = [torch.from_numpy(setting.constants[name]) for name in ("wo", "bo")]

    def project(x: Any) -> Any:
        """`[3, sequences, heads, length, size]`"""
        return linear(x, weight, bias).unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)

    def dense(piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"])
        mask = torch.from_numpy(key_bias(piece)) if piece.is_padded else None
        return lambda: linear(attend(*project(x), mask).transpose(1, 2).flatten(2), *last)

    def packed(piece: Piece) -> Call:
        x, parts = (
            torch.from_numpy(piece.arrays["x"]),
            [part for part in spans(piece.offsets) if part.stop > part.start],
        )

        def call() -> Any:
            qkv = project(x)
            mixed = [attend(*qkv[:, :, :, part]).transpose(1, 2) for part in parts]
            return linear(torch.cat(mixed, 1).flatten(2), *last)

        return call

    yield Engine("linear, and a loop of attention", ("packed",), packed)
    yield Engine("linear and scaled_dot_product_attention", _LAYOUTS, dense, _scratch(setting))


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, Kind, node

    size = setting.found.size
    weights = {"w": _joined(setting, "w").T, "b": _joined(setting, "b"), "wo": setting.constants["wo"].T}
    attributes = {"num_heads": size("h"), "scale": setting.found.numbers["scale"]}
    nodes = [
        node("MatMul", ["x", "w"], ["qkv"]),
        node("Split", ["qkv"], list("qkv"), axis=2, num_outputs=3),
        node("MultiHeadAttention", [*"qkv", "b", "lengths"], ["a"], domain="com.microsoft", **attributes),
        node("MatMul", ["a", "wo"], ["product"]),
        node("Add", ["product", "bo"], ["out"]),
    ]
    inputs: dict[str, Kind] = {"x": (np.float32, [None, None, size("e")]), "lengths": (np.int32, [None])}
    graph = Graph(nodes, inputs, {**weights, "bo": setting.constants["bo"]}, setting.threads)

    def prepare(piece: Piece) -> Call:
        x = piece.arrays["x"]
        return graph.bind({"x": x, "lengths": np.maximum(piece.lengths, 1).astype(np.int32)}, x.shape)

    yield Engine("MatMul and MultiHeadAttention", _LAYOUTS, prepare, _scratch(setting))
