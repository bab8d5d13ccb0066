"""Peers for paged_attention. Neither library reads pages on a CPU.

So a peer either gathers each sequence's pages, which is timed, or keeps a contiguous cache, which is filled untimed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.pages import CACHES, contiguous
from measure.bench.peers import masked_attention
from measure.bench.peers.attention import scale_of
from measure.bench.peers.engine import Call, Engine, Setting, spans
from measure.bench.peers.masked_attention import Arrays, Bind, pytorch_binds, sequence_loop
from measure.bench.peers.operands import Operands
from ragtune.errors import RagtuneError
from ragtune.operators import PagedAttention
from ragtune.runtime.arrays import Array

_HEADS_FIRST = "on a contiguous cache with heads first"


def _on_contiguous_keys(engine: Engine, name: str = "on a contiguous cache") -> Engine:
    def prepare(piece: Piece) -> Call:
        return engine.prepare(replace(piece, arrays=contiguous(piece.arrays)))

    return replace(engine, name=f"{engine.name}, {name}", prepare=prepare)


def _heads_first(bind: Bind, arrays: Arrays, shape: tuple[int, ...]) -> Call:
    """As the caches of transformers are stored."""
    stored = {name: np.ascontiguousarray(arrays[name].swapaxes(0, 1)).swapaxes(0, 1) for name in "kv"}
    return bind({"q": arrays["q"], **stored}, shape)


def _gathering(operator: PagedAttention, name: str, bind: Bind) -> Engine:
    """Every sequence is gathered into the same two buffers, so that they stay in the CPU's cache if they fit."""
    import torch

    def operands(piece: Piece) -> Operands:
        keys = piece.arrays["kv_offsets"]
        inputs = {
            "q": (piece.arrays["q"], piece.offsets),
            "keys": (np.arange(keys[-1]), keys),
            "pages": (piece.arrays["block_table"], None),
        }
        return Operands(inputs, piece.offsets, (operator.heads, operator.head_dim))

    def prepare(piece: Piece) -> Call:
        pools = [torch.from_numpy(piece.arrays[cache]) for cache in CACHES.values()]
        buffers = [pool.new_empty(piece.arrays["block_table"].shape[1], *pool.shape[1:]) for pool in pools]

        def gather_and_attend(arrays: Arrays, shape: tuple[int, ...]) -> Call:
            count = len(arrays["keys"])
            pages = torch.from_numpy(arrays["pages"][: -(-count // operator.page_size)])
            filled = [buffer[: len(pages)] for buffer in buffers]
            k, v = (each.flatten(0, 1)[:count].numpy() for each in filled)
            attend = bind({"q": arrays["q"], "k": k, "v": v}, shape)

            def call() -> Any:
                for pool, buffer in zip(pools, filled, strict=True):
                    torch.index_select(pool, 0, pages, out=buffer)
                return attend()

            return call

        return sequence_loop(operator, name, gather_and_attend, operands).prepare(piece)

    plain = sequence_loop(operator, name, bind)
    return replace(plain, name=f"{plain.name}, after a gather of pages", prepare=prepare)


def pytorch(setting: Setting) -> Iterator[Engine]:
    operator: PagedAttention = setting.operator
    for name, bind in pytorch_binds(operator, is_heads_first=True):
        engine = sequence_loop(operator, name, functools.partial(_heads_first, bind))
        yield _on_contiguous_keys(engine, _HEADS_FIRST)
    yield from map(_on_contiguous_keys, masked_attention.pytorch(setting))
    for name, bind in pytorch_binds(operator):
        yield _gathering(operator, name, bind)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    if setting.operator.causal and not setting.operator.lse:
        yield from map(_on_contiguous_keys, _group_query_attention(setting))
    for engine in masked_attention.onnxruntime(setting, is_heads_first=True):
        yield _on_contiguous_keys(engine, _HEADS_FIRST)
    yield from map(_on_contiguous_keys, masked_attention.onnxruntime(setting))


def _group_query_attention(setting: Setting) -> Iterator[Engine]:
    """Its past and present are one buffer, so a call writes only the keys of its own queries there."""
    from measure.bench.peers.onnx_graph import Graph, node

    operator: PagedAttention = setting.operator
    groups, size, before = operator.kv_heads or operator.heads, operator.head_dim, operator.reach[0]
    ranks = {"q": 3, "k": 3, "v": 3, "past_k": 4, "past_v": 4}
    inputs: dict[str, Any] = {name: (np.float32, [None] * rank) for name, rank in ranks.items()}
    inputs |= dict.fromkeys(("last", "longest"), (np.int32, [None]))
    outputs = ["out", "present_k", "present_v"]
    step = node(
        "GroupQueryAttention",
        list(inputs),
        outputs,
        domain="com.microsoft",
        num_heads=operator.heads,
        kv_num_heads=groups,
        scale=scale_of(operator),
        softcap=operator.softcap or 0.0,
        local_window_size=-1 if before is None else before + 1,
    )
    graph = Graph([step], inputs, {}, setting.threads, outputs)

    def bind(q: Array, sequences: dict[str, list[Array]]) -> Call:
        """`q` is `[sequences, queries, features]`, and `sequences` has the keys and the values of each."""
        counts = np.array([len(each) for each in sequences["k"]], np.int32)
        if counts.min() < q.shape[1]:
            raise RagtuneError("it needs a key for each query")
        given = {"q": q, "last": counts - 1, "longest": counts.max(keepdims=True)}
        results = {"out": np.empty_like(q)}
        for name, parts in sequences.items():
            cache = np.zeros((len(q), groups, counts.max(), size), np.float32)
            for row, part in zip(cache, parts, strict=True):
                row[:, : len(part)] = part.swapaxes(0, 1)
            given[name] = np.stack([part[-q.shape[1] :] for part in parts]).reshape(*q.shape[:2], -1)
            given[f"past_{name}"] = results[f"present_{name}"] = cache
        return graph.bind_to(given, results, results["out"])

    def one_sequence(arrays: Arrays, shape: tuple[int, ...]) -> Call:
        return bind(arrays["q"].reshape(1, shape[0], -1), {name: [arrays[name]] for name in "kv"})

    each_sequence = sequence_loop(operator, "GroupQueryAttention", one_sequence)

    def whole_batch(piece: Piece) -> Call:
        """It takes several sequences that have a past only if each has one query."""
        keys = piece.arrays["kv_offsets"]
        if (piece.lengths != 1).any() or not np.diff(keys).all():
            return each_sequence.prepare(piece)
        q = piece.arrays["q"].reshape(len(piece.lengths), 1, -1)
        return bind(q, {name: [piece.arrays[name][rows] for rows in spans(keys)] for name in "kv"})

    yield replace(each_sequence, name="GroupQueryAttention", prepare=whole_batch)
    yield each_sequence
