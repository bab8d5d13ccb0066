"""Peers for attention. Padding sits at the end of a sequence, so a causal call needs no mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.operators import Attention, AttentionFields
from ragtune.runtime.arrays import Array

_LAYOUTS = ("loop", "sorted", "padded")


def scale_of(operator: AttentionFields) -> float:
    return operator.head_dim**-0.5 if operator.scale is None else operator.scale


def _kept_keys(piece: Piece) -> Array:
    """`[sequences, longest]`. An empty sequence keeps one key, so that its unused rows are not NaN."""
    return np.arange(piece.lengths.max()) < np.maximum(piece.lengths, 1)[:, None]


def key_bias(piece: Piece) -> Array:
    return np.where(_kept_keys(piece), 0, -np.inf).astype(np.float32)[:, None, None, :]


def _with_a_key_head_each(piece: Piece, heads: int) -> list[Array]:
    arrays = [piece.arrays[name] for name in "qkv"]
    return [array if array.shape[2] == heads else array.repeat(heads // array.shape[2], axis=2) for array in arrays]


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    def tensor(array: Array) -> Any:
        return torch.from_numpy(array).to(getattr(torch, setting.dtype))

    operator: Attention = setting.operator
    heads, causal, scale = operator.heads, operator.causal, scale_of(operator)
    grouped = operator.kv_heads not in (None, heads)

    def fused(piece: Piece) -> Call:
        q, k, v = (tensor(piece.arrays[name]).transpose(1, 2) for name in "qkv")
        mask = tensor(key_bias(piece)) if piece.is_padded and not causal else None
        return lambda: scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        ).transpose(1, 2)

    def products(piece: Piece) -> Call:
        q, k, v = (tensor(array[0]).transpose(0, 1) for array in _with_a_key_head_each(piece, heads))
        keys, length = k.transpose(1, 2), q.shape[1]
        bias = torch.full((length, length), -np.inf).triu(1) if causal else torch.zeros(())
        bias, beta = bias.to(q.dtype), float(causal)
        return lambda: torch.bmm(torch.baddbmm(bias, q, keys, beta=beta, alpha=scale).softmax(-1), v).transpose(0, 1)

    def jagged(piece: Piece) -> Call:
        offsets = torch.from_numpy(piece.offsets)
        shortest, longest = int(piece.lengths.min()), int(piece.lengths.max())
        q, k, v = (
            torch.nested.nested_tensor_from_jagged(
                torch.from_numpy(array[0]), offsets, min_seqlen=shortest, max_seqlen=longest
            ).transpose(1, 2)
            for array in _with_a_key_head_each(piece, heads)
        )
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2).values()

    def scores(sequences: int, longest: int) -> int:
        return 12 * sequences * heads * longest**2

    yield Engine("scaled_dot_product_attention", _LAYOUTS, fused)
    yield Engine("bmm and softmax", ("loop",), products, scores)
    yield Engine("scaled_dot_product_attention", ("jagged",), jagged, scores)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, Kind, node

    operator: Attention = setting.operator
    heads, causal, scale = operator.heads, operator.causal, scale_of(operator)
    kv_heads = operator.kv_heads or heads

    def graph(kind: str, extra: list[str], types: dict[str, Kind], **attributes: Any) -> Graph:
        outputs = ["out", "keys", "values"] if kind == "GroupQueryAttention" else ["out"]
        domain = "" if kind == "Attention" else "com.microsoft"
        step = node(kind, [*"qkv", *extra], outputs, domain=domain, scale=scale, **attributes)
        counts = {"q": heads, **dict.fromkeys("kv", attributes.get("kv_num_heads", heads))}
        inputs = {name: (np.float32, [None, None, count * operator.head_dim]) for name, count in counts.items()}
        return Graph([step], {**inputs, **types}, {}, setting.threads)

    def bind(chosen: Graph, arrays: list[Array], **extra: Array) -> Call:
        inputs = {name: array.reshape(*array.shape[:2], -1) for name, array in zip("qkv", arrays, strict=True)}
        return chosen.bind({**inputs, **extra}, inputs["q"].shape)

    # All pieces of a layout go to one session: two would keep two thread pools spinning.
    multi_head = {"num_heads": heads, "unidirectional": int(causal)}
    plain = graph("MultiHeadAttention", [], {}, **multi_head)
    masked = graph("MultiHeadAttention", ["", "lengths"], {"lengths": (np.int32, [None])}, **multi_head)
    standard = {"q_num_heads": heads, "kv_num_heads": kv_heads, "is_causal": int(causal)}
    standard_plain = graph("Attention", [], {}, **standard)
    standard_masked = graph("Attention", ["bias"], {"bias": (np.float32, [None] * 4)}, **standard)
    group_query = graph(
        "GroupQueryAttention",
        ["", "", "last", "longest"],
        {"last": (np.int32, [None]), "longest": (np.int32, [None])},
        num_heads=heads,
        kv_num_heads=kv_heads,
        **({} if causal else {"causal": 0}),  # Older releases lack this attribute, and are always causal.
    )

    def multi_head_attention(piece: Piece) -> Call:
        arrays = _with_a_key_head_each(piece, heads)
        if causal or len(piece.lengths) == 1:
            return bind(plain, arrays)
        return bind(masked, arrays, lengths=np.maximum(piece.lengths, 1).astype(np.int32))

    def standard_attention(piece: Piece) -> Call:
        arrays = [piece.arrays[name] for name in "qkv"]
        if causal or len(piece.lengths) == 1:
            return bind(standard_plain, arrays)
        return bind(standard_masked, arrays, bias=key_bias(piece).repeat(piece.lengths.max(), axis=2))

    def group_query_attention(piece: Piece) -> Call:
        last = (np.maximum(piece.lengths, 1) - 1).astype(np.int32)
        return bind(group_query, [piece.arrays[name] for name in "qkv"], last=last, longest=last.max(keepdims=True) + 1)

    def scores(sequences: int, longest: int) -> int:
        return 4 * sequences * (heads + 2) * longest**2

    yield Engine("GroupQueryAttention", _LAYOUTS, group_query_attention, scores)
    yield Engine("MultiHeadAttention", _LAYOUTS, multi_head_attention, scores)
    yield Engine("Attention", _LAYOUTS, standard_attention, scores)
