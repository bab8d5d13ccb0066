"""Peers for attention with a window, or with keys of their own: a call for each sequence, with its mask made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from measure.bench.layouts import Piece
from measure.bench.peers.attention import scale_of
from measure.bench.peers.engine import Call, Engine, Setting, spans
from ragtune.operators import Attention


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    operator: Attention = setting.operator
    options = {"scale": scale_of(operator), "enable_gqa": operator.kv_heads not in (None, operator.heads)}

    def mask(queries: int, keys: int) -> Any:
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        allowed = (behind.abs() < (operator.window or queries + keys)) & ((behind >= 0) | (not operator.causal))
        return None if allowed.all() else torch.zeros(queries, keys).masked_fill(~allowed, -torch.inf)

    def loop(piece: Piece) -> Call:
        q, k, v = (torch.from_numpy(piece.arrays[name]).transpose(0, 1)[None] for name in "qkv")
        pairs = zip(spans(piece.offsets), spans(piece.arrays[operator.offsets_arguments[-1]]), strict=True)
        calls = [
            (q[:, :, rows], k[:, :, keys], v[:, :, keys], mask(rows.stop - rows.start, keys.stop - keys.start))
            for rows, keys in pairs
        ]
        return lambda: [scaled_dot_product_attention(*call, **options).transpose(1, 2) for call in calls]

    yield Engine("a loop of scaled_dot_product_attention", ("ragged",), loop, lambda count, longest: 16 * longest**2)
