"""Peers for attention with a window, or with keys of their own, as in decoding: a call for each sequence.

Most take the heads of a group as more rows of queries, so that the keys which they share are read once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.attention import scale_of
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.operands import Operands, loop
from ragtune.operators import Attention
from ragtune.runtime.arrays import Array

_Arrays = dict[str, Array]


def _loop(operator: Attention, name: str, bind: Callable[[_Arrays, tuple[int, ...]], Call]) -> Engine:
    def operands(piece: Piece) -> Operands:
        keys = piece.arrays[operator.offsets_arguments[-1]]
        inputs = {name: (piece.arrays[name], piece.offsets if name == "q" else keys) for name in "qkv"}
        return Operands(inputs, piece.offsets, (operator.heads, operator.head_dim))

    return loop(name, operands, bind, lambda count, longest: (16 + 12 * operator.heads) * longest**2)


def _bias(operator: Attention, arrays: _Arrays, repeats: int = 1) -> Array | None:
    """`[queries × repeats, keys]`, or None if no key is excluded."""
    queries, keys = len(arrays["q"]), len(arrays["k"])
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    allowed = (abs(behind) < (operator.window or queries + keys)) & ((behind >= 0) | (not operator.causal))
    return None if allowed.all() else np.where(allowed, np.float32(0), np.float32(-np.inf)).repeat(repeats, 0)


def _by_group(arrays: _Arrays) -> tuple[Array, Array, Array]:
    """Views: `[groups, queries, heads of a group, features]`, and twice `[groups, keys, features]`."""
    q, k, v = (arrays[name] for name in "qkv")
    return q.reshape(len(q), k.shape[1], -1, q.shape[2]).swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    operator: Attention = setting.operator
    groups, scale, nothing = operator.kv_heads or operator.heads, scale_of(operator), torch.zeros(())
    members = operator.heads // groups

    def bias_of(arrays: _Arrays, repeats: int) -> Any:
        bias = _bias(operator, arrays, repeats)
        return None if bias is None else torch.from_numpy(bias)

    def attend(q: Any, keys: Any, v: Any, bias: Any) -> Any:
        scores = torch.baddbmm(nothing if bias is None else bias, q, keys, beta=bias is not None, alpha=scale)
        return torch.bmm(scores.softmax(2), v)

    def fused(arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = (torch.from_numpy(arrays[name]).transpose(0, 1)[None] for name in "qkv")
        bias = bias_of(arrays, 1)
        return lambda: scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=members > 1).transpose(1, 2)

    def fused_rows(arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = (torch.from_numpy(each[None]) for each in _by_group(arrays))
        bias = bias_of(arrays, members)
        return lambda: (
            scaled_dot_product_attention(q.flatten(2, 3), k, v, bias, scale=scale).reshape_as(q).transpose(1, 2)
        )

    def products(arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = map(torch.from_numpy, _by_group(arrays))
        keys, bias = k.mT, bias_of(arrays, members)
        return lambda: attend(q.flatten(1, 2), keys, v, bias).view(q.shape).transpose(0, 1)

    def block_diagonal(arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        """More arithmetic, but one query then reads keys and values in the order that they are stored."""
        if len(arrays["q"]) > 1:
            return products(arrays, shape)
        q = torch.from_numpy(arrays["q"]).view(groups, members, 1, -1)
        k, v = (torch.from_numpy(arrays[name]).flatten(1)[None] for name in "kv")
        own, keys, bias = torch.eye(groups)[:, None, :, None], k.mT, bias_of(arrays, 1)

        def call() -> Any:
            out = attend((q * own).view(1, operator.heads, -1), keys, v, bias)
            return out.view(groups, members, groups, -1).diagonal(0, 0, 2).permute(2, 0, 1)

        return call

    if members > 1:
        yield _loop(operator, "scaled_dot_product_attention, a group's heads as rows", fused_rows)
    yield _loop(operator, "bmm and softmax", products)
    if operator.cross and groups > 1:
        yield _loop(operator, "mm with block-diagonal queries", block_diagonal)
    yield _loop(operator, "scaled_dot_product_attention", fused)


def numpy(setting: Setting) -> Iterator[Engine]:
    operator: Attention = setting.operator
    scale = np.float32(scale_of(operator))

    def products(arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = _by_group(arrays)
        bias = _bias(operator, arrays, q.shape[2])

        def call() -> Any:
            scores = (q * scale).reshape(len(q), -1, q.shape[3]) @ k.swapaxes(1, 2)
            if bias is not None:
                scores += bias
            scores -= scores.max(2, keepdims=True)
            weights = np.exp(scores, out=scores)
            return (weights @ v / weights.sum(2, keepdims=True)).reshape(q.shape).swapaxes(0, 1)

        return call

    yield _loop(operator, "matmul and exp", products)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    operator: Attention = setting.operator
    if operator.causal or operator.window:
        return
    groups, size = operator.kv_heads or operator.heads, operator.head_dim
    members, swap = operator.heads // groups, [0, 2, 1, 3]
    shapes = {"as_rows": np.array([1, -1, groups * size]), "by_member": np.array([-1, members, groups, size])}
    inputs = {"q": (np.float32, [None] * 4), **dict.fromkeys("kv", (np.float32, [None] * 3))}

    def bind(graph: Graph, arrays: _Arrays, shape: tuple[int, ...]) -> Call:
        q = arrays["q"].reshape(-1, groups, members, size)
        return graph.bind({"q": q, **{name: arrays[name].reshape(1, -1, groups * size) for name in "kv"}}, q.shape)

    for kind, attributes in (
        ("MultiHeadAttention", {"domain": "com.microsoft", "num_heads": groups}),
        ("Attention", {"q_num_heads": groups, "kv_num_heads": groups}),
    ):
        nodes = [
            node("Transpose", ["q"], ["turned"], perm=swap),
            node("Reshape", ["turned", "as_rows"], ["rows"]),
            node(kind, ["rows", "k", "v"], ["mixed"], scale=scale_of(operator), **attributes),
            node("Reshape", ["mixed", "by_member"], ["split"]),
            node("Transpose", ["split"], ["out"], perm=swap),
        ]
        yield _loop(operator, kind, functools.partial(bind, Graph(nodes, inputs, shapes, setting.threads)))
