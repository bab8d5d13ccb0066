"""Peers for attention with one query for each segment, as a recommender's target attends to a user's history."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.operands import Operands, loop, numpy_loop
from measure.bench.peers.patterns import SIZE, Pattern
from ragtune.runtime.arrays import Array

PATTERNS = [
    Pattern(
        {"j": "offsets", "d": SIZE, "e": SIZE},
        {"q": ["b", "d"], "k": ["j", "d"], "v": ["j", "e"], "scale": []},
        ["p[j] = softmax(j, sum(d, q[b,d] * k[j,d]) * scale)", "out[b,e] = sum(j, p[j] * v[j,e])"],
    )
]


def _operands(piece: Piece) -> Operands:
    q, k, v = (piece.arrays[name] for name in "qkv")
    inputs = {"q": (q[:, None], None), "k": (k, piece.offsets), "v": (v, piece.offsets)}
    return Operands(inputs, None, (1, v.shape[1]))


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import embedding_bag, scaled_dot_product_attention

    from measure.bench.peers.micro_batches import Dense, looped, micro_batched

    scale, nothing = setting.found.numbers["scale"], torch.zeros(())

    def products(q: Any, k: Any, v: Any, bias: Any) -> Any:
        scores = torch.baddbmm(nothing if bias is None else bias[:, None], q, k.mT, alpha=scale)
        return torch.bmm(scores.softmax(2), v)

    def fused(q: Any, k: Any, v: Any, bias: Any) -> Any:
        mask = None if bias is None else bias[:, None, None]
        return scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], mask, scale=scale)

    def packed(is_sampled: bool, piece: Piece) -> Call:
        q, k, v = (torch.from_numpy(piece.arrays[name]) for name in "qkv")
        offsets, rows = torch.from_numpy(piece.offsets), torch.arange(len(k))
        owners = torch.from_numpy(piece.segments.repeat(piece.lengths))
        pairs = torch.sparse_csr_tensor(offsets, rows, torch.zeros(len(k)), (len(q), len(k)))

        def call() -> Any:
            if is_sampled:
                scores = torch.sparse.sampled_addmm(pairs, q, k.T, beta=0, alpha=scale).values()
            else:
                scores = (q * scale).index_select(0, owners).mul_(k).sum(1)
            maxima = torch.segment_reduce(scores, "max", offsets=offsets, unsafe=True)
            weights = scores.sub_(maxima.index_select(0, owners)).exp_()
            totals = torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)
            sums = embedding_bag(rows, v, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
            return sums.div_(totals.clamp_(min=1)[:, None])

        return call

    yield Engine("sampled_addmm, segment_reduce and embedding_bag", ("ragged",), functools.partial(packed, True))
    yield Engine("index_select, segment_reduce and embedding_bag", ("ragged",), functools.partial(packed, False))
    for name, compute in (("bmm and softmax", products), ("scaled_dot_product_attention", fused)):
        dense = Dense(name, compute, takes_bias=True)
        yield looped(dense, _operands)
        yield from micro_batched(dense, _operands)


def numpy(setting: Setting) -> Iterator[Engine]:
    scale = np.float32(setting.found.numbers["scale"])

    def products(q: Array, k: Array, v: Array) -> Any:
        scores = k.dot(q[0] * scale)
        weights = np.exp(scores - scores.max())
        return weights.dot(v) / weights.sum()

    yield numpy_loop("gemv and exp", _operands, products)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    nodes = [
        node("Gemm", ["q", "k"], ["scores"], transB=1, alpha=setting.found.numbers["scale"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v"], ["out"]),
    ]
    graph = Graph(nodes, dict.fromkeys("qkv", (np.float32, [None, None])), {}, setting.threads)
    yield loop("Gemm and Softmax", _operands, graph.bind)
