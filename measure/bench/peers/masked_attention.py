"""Peers for attention with a window, a soft cap, `lse`, or keys of its own, as in decoding: a call for each sequence.

Most take the heads of a group as more rows of queries, so that the keys which they share are read once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.attention import scale_of
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.operands import Operands, OperandsOf, loop
from ragtune.operators import Attention, AttentionFields
from ragtune.runtime.arrays import Array

Arrays = dict[str, Array]
Bind = Callable[[Arrays, tuple[int, ...]], Call]
"""From one sequence's `q`, `k` and `v`, and its result's shape."""


def sequence_loop(operator: AttentionFields, name: str, bind: Bind, operands_of: OperandsOf | None = None) -> Engine:
    def operands(piece: Piece) -> Operands:
        keys = piece.arrays[operator.offsets_arguments[-1]]
        inputs = {name: (piece.arrays[name], piece.offsets if name == "q" else keys) for name in "qkv"}
        return Operands(inputs, piece.offsets, (operator.heads, operator.head_dim))

    def without_keys(shape: tuple[int, ...]) -> Any:
        out = np.zeros(shape, np.float32)
        return (out, np.full(shape[:2], -np.inf, np.float32)) if operator.lse else out

    def scores(sequences: int, longest: int) -> int:
        return (16 + 12 * operator.heads) * longest**2

    return loop(name, operands_of or operands, bind, scores, without_keys)


def _allowed(operator: AttentionFields, queries: int, keys: int) -> Array:
    behind, (before, after) = np.arange(keys - queries, keys)[:, None] - np.arange(keys), operator.reach
    allowed: Array = (behind <= (keys if before is None else before)) & (
        -behind <= (queries if after is None else after)
    )
    return allowed


def _bias(operator: AttentionFields, arrays: Arrays, repeats: int = 1) -> Array | None:
    """`[queries × repeats, keys]`, or None if no key is excluded."""
    allowed = _allowed(operator, len(arrays["q"]), len(arrays["k"]))
    return None if allowed.all() else np.where(allowed, np.float32(0), np.float32(-np.inf)).repeat(repeats, 0)


def _by_group(arrays: Arrays) -> tuple[Array, Array, Array]:
    """Views: `[groups, queries, heads of a group, features]`, and twice `[groups, keys, features]`."""
    q, k, v = (arrays[name] for name in "qkv")
    return q.reshape(len(q), k.shape[1], -1, q.shape[2]).swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1)


def pytorch_binds(operator: AttentionFields, is_heads_first: bool = False) -> Iterator[tuple[str, Bind]]:
    """Each keeps views of the keys and values. `is_heads_first` says that each head's are stored together."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    groups, scale, nothing = operator.kv_heads or operator.heads, scale_of(operator), torch.zeros(())
    members, cap = operator.heads // groups, operator.softcap

    def bias_of(arrays: Arrays, repeats: int) -> Any:
        bias = _bias(operator, arrays, repeats)
        return None if bias is None else torch.from_numpy(bias)

    def scores_of(q: Any, keys: Any, bias: Any) -> Any:
        if cap is None:
            return torch.baddbmm(nothing if bias is None else bias, q, keys, beta=bias is not None, alpha=scale)
        scores = torch.baddbmm(nothing, q, keys, beta=0, alpha=scale / cap).tanh_().mul_(cap)
        return scores if bias is None else scores.add_(bias)

    def fused(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = (torch.from_numpy(arrays[name]).transpose(0, 1)[None] for name in "qkv")
        is_causal = operator.reach == (None, 0) and q.shape[2] == k.shape[2]
        bias = None if is_causal else bias_of(arrays, 1)
        return lambda: scaled_dot_product_attention(
            q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=members > 1
        ).transpose(1, 2)

    def fused_rows(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = (torch.from_numpy(each[None]) for each in _by_group(arrays))
        bias = bias_of(arrays, members)
        return lambda: (
            scaled_dot_product_attention(q.flatten(2, 3), k, v, bias, scale=scale).reshape_as(q).transpose(1, 2)
        )

    def fused_with_lse(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        """The kernel behind `scaled_dot_product_attention`, which drops this second result."""
        q, k, v = (torch.from_numpy(each[None]) for each in _by_group(arrays))
        bias, attend = bias_of(arrays, members), torch._scaled_dot_product_flash_attention_for_cpu

        def call() -> Any:
            out, lse = attend(q.flatten(2, 3), k, v, attn_mask=bias, scale=scale)
            return out.reshape_as(q).transpose(1, 2), lse.reshape(q.shape[:4]).transpose(1, 2)

        return call if _allowed(operator, shape[0], k.shape[2]).any(1).all() else products(arrays, shape)

    def causal_with_lse(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        """It skips the masked half, but its mask lines the first query up with the first key."""
        if len(arrays["q"]) != len(arrays["k"]):
            return fused_with_lse(arrays, shape)
        q, k, v = (torch.from_numpy(arrays[name]).transpose(0, 1)[None] for name in "qkv")
        attend = torch._scaled_dot_product_flash_attention_for_cpu
        return lambda: tuple(each.transpose(1, 2) for each in attend(q, k, v, is_causal=True, scale=scale))

    def products(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = map(torch.from_numpy, _by_group(arrays))
        keys, bias = k.mT, bias_of(arrays, members)
        all_see_keys = _allowed(operator, shape[0], k.shape[1]).any(1).all()

        def call() -> Any:
            scores = scores_of(q.flatten(1, 2), keys, bias)
            out = torch.bmm(scores.softmax(2), v).view(q.shape).transpose(0, 1)
            out = out if all_see_keys else out.nan_to_num_(0)
            return (out, scores.logsumexp(2).view(q.shape[:3]).transpose(0, 1)) if operator.lse else out

        return call

    def block_diagonal(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        """More arithmetic, but one query then reads keys and values in the order that they are stored."""
        if len(arrays["q"]) > 1:
            return products(arrays, shape)
        q = torch.from_numpy(arrays["q"]).view(groups, members, 1, -1)
        k, v = (torch.from_numpy(arrays[name]).flatten(1)[None] for name in "kv")
        own, keys, bias = torch.eye(groups)[:, None, :, None], k.mT, bias_of(arrays, 1)

        def call() -> Any:
            scores = scores_of((q * own).view(1, operator.heads, -1), keys, bias)
            out = torch.bmm(scores.softmax(2), v).view(groups, members, groups, -1).diagonal(0, 0, 2).permute(2, 0, 1)
            return (out, scores.logsumexp(2)) if operator.lse else out

        return call

    is_plain = cap is None and not operator.lse
    if is_plain and members > 1:
        yield "scaled_dot_product_attention, a group's heads as rows", fused_rows
    if operator.lse and cap is None:
        yield "flash attention, a group's heads as rows", fused_with_lse
        if operator.reach == (None, 0):
            yield "causal flash attention", causal_with_lse
    yield "bmm and softmax", products
    if len(operator.offsets_arguments) > 1 and groups > 1 and not is_heads_first:
        yield "mm with block-diagonal queries", block_diagonal
    if is_plain:
        yield "scaled_dot_product_attention", fused


def pytorch(setting: Setting) -> Iterator[Engine]:
    for name, bind in pytorch_binds(setting.operator):
        yield sequence_loop(setting.operator, name, bind)


def numpy(setting: Setting) -> Iterator[Engine]:
    operator: Attention = setting.operator
    cap = operator.softcap
    scale = np.float32(scale_of(operator) / (cap or 1))

    def products(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        q, k, v = _by_group(arrays)
        bias = _bias(operator, arrays, q.shape[2])

        def call() -> Any:
            scores = (q * scale).reshape(len(q), -1, q.shape[3]) @ k.swapaxes(1, 2)
            if cap:
                scores = np.tanh(scores, out=scores) * np.float32(cap)
            if bias is not None:
                scores += bias
            maxima = scores.max(2, keepdims=True)
            scores -= maxima
            weights = np.exp(scores, out=scores)
            totals = weights.sum(2, keepdims=True)
            out = (weights @ v / totals).reshape(q.shape).swapaxes(0, 1)
            return (out, (maxima + np.log(totals)).reshape(q.shape[:3]).swapaxes(0, 1)) if operator.lse else out

        return call

    yield sequence_loop(operator, "matmul and exp", products)


def onnxruntime(setting: Setting, is_heads_first: bool = False) -> Iterator[Engine]:
    """None of its attentions gives `lse`. `is_heads_first` stores each head's keys together, untimed."""
    operator: AttentionFields = setting.operator
    groups = operator.kv_heads or operator.heads
    if operator.lse:
        return
    loop_of = functools.partial(_onnx_loop, setting, is_heads_first)
    if not operator.softcap and not is_heads_first:
        yield loop_of("MultiHeadAttention", ["", "", "bias"], domain="com.microsoft", num_heads=groups)
    counts = {} if is_heads_first else {"q_num_heads": groups, "kv_num_heads": groups}
    yield loop_of("Attention", ["bias"], softcap=operator.softcap or 0.0, **counts)


def _onnx_loop(setting: Setting, is_heads_first: bool, kind: str, mask_inputs: list[str], **attributes: Any) -> Engine:
    from measure.bench.peers.onnx_graph import Graph, node

    operator: AttentionFields = setting.operator
    groups, size = operator.kv_heads or operator.heads, operator.head_dim
    members = operator.heads // groups
    if is_heads_first:
        swap, as_rows, by_member = [1, 0, 2, 3], [1, groups, -1, size], [groups, -1, members, size]
    else:
        swap, as_rows, by_member = [0, 2, 1, 3], [1, -1, groups * size], [-1, members, groups, size]
    shapes = {"as_rows": np.array(as_rows), "by_member": np.array(by_member)}

    def engine(is_masked: bool) -> Engine:
        extra = mask_inputs if is_masked else []
        nodes = [
            node("Transpose", ["q"], ["turned"], perm=swap),
            node("Reshape", ["turned", "as_rows"], ["rows"]),
            node(kind, ["rows", "k", "v", *extra], ["mixed"], scale=scale_of(operator), **attributes),
            node("Reshape", ["mixed", "by_member"], ["split"]),
            node("Transpose", ["split"], ["out"], perm=swap),
        ]
        ranks = {"q": 4, **dict.fromkeys("kv", len(as_rows))} | ({"bias": 4} if is_masked else {})
        inputs = {name: (np.float32, [None] * rank) for name, rank in ranks.items()}
        graph = Graph(nodes, inputs, shapes, setting.threads)
        return sequence_loop(operator, kind, functools.partial(bind, graph, is_masked))

    def bind(graph: Graph, is_masked: bool, arrays: Arrays, shape: tuple[int, ...]) -> Call:
        q = arrays["q"].reshape(-1, groups, members, size)
        stored = {name: arrays[name].swapaxes(0, 1) if is_heads_first else arrays[name] for name in "kv"}
        inputs = {"q": q, **{name: np.ascontiguousarray(each).reshape(as_rows) for name, each in stored.items()}}
        if is_masked:
            bias = _bias(operator, arrays, members)
            bias = np.zeros((len(q) * members, len(arrays["k"])), np.float32) if bias is None else bias
            inputs["bias"] = bias[None, None]
        return graph.bind(inputs, q.shape)

    plain, masked = engine(False), engine(True)

    def prepare(piece: Piece) -> Call:
        """All sequences go to one session: two would keep two thread pools spinning."""
        keys = np.diff(piece.arrays[operator.offsets_arguments[-1]])
        sees_all = all(_allowed(operator, *pair).all() for pair in zip(piece.lengths, keys, strict=True))
        return (plain if sees_all else masked).prepare(piece)

    return replace(plain, prepare=prepare)
