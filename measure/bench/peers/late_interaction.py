"""Peers for late interaction: the sum, over a query's tokens, of the best match in its document."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting, spans
from measure.bench.peers.patterns import SIZE, Pattern
from ragtune.runtime.arrays import Array

PATTERNS = [
    Pattern(
        {"i": "offsets", "j": "doc_offsets", "d": SIZE},
        {"q": ["i", "d"], "doc": ["j", "d"]},
        ["out[b] = sum(i, max(j, sum(d, q[i,d] * doc[j,d])))"],
    )
]


def _pairs(piece: Piece) -> list[tuple[Array, Array]]:
    queries, documents = (spans(piece.arrays[name]) for name in ("offsets", "doc_offsets"))
    return [(piece.arrays["q"][i], piece.arrays["doc"][j]) for i, j in zip(queries, documents, strict=True)]


def numpy(setting: Setting) -> Iterator[Engine]:
    def loop(piece: Piece) -> Call:
        pairs = _pairs(piece)
        return lambda: np.array([(q @ doc.T).max(1).sum() for q, doc in pairs])

    yield Engine("a loop of matmul, max and sum", ("ragged",), loop)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    def loop(piece: Piece) -> Call:
        pairs = [(torch.from_numpy(q), torch.from_numpy(doc).T) for q, doc in _pairs(piece)]
        return lambda: [torch.mm(q, doc).amax(1).sum() for q, doc in pairs]

    def micro_batches(size: int, piece: Piece) -> Call:
        pairs = _pairs(piece)
        order = np.argsort([len(doc) for _, doc in pairs])
        batches = [[torch.from_numpy(side) for side in _padded(pairs, part)] for part in _parts(order, size)]
        back = torch.from_numpy(np.argsort(order))
        return lambda: torch.cat([torch.bmm(q, doc.mT).amax(2).sum(1) for q, doc in batches])[back]

    yield Engine("a loop of mm, amax and sum", ("ragged",), loop)
    for size in (4, 8, 32):
        prepare = functools.partial(micro_batches, size)
        yield Engine(f"bmm, sorted micro-batches of {size}", ("ragged",), prepare, pads_untimed=True)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    nodes = [
        node("FusedMatMul", ["q", "doc"], ["s"], domain="com.microsoft", transB=1),
        node("ReduceMax", ["s", "last"], ["best"], keepdims=0),
        node("ReduceSum", ["best", "last"], ["out"], keepdims=0),
    ]
    inputs = dict.fromkeys(("q", "doc"), (np.float32, [None] * 3))
    graph = Graph(nodes, inputs, {"last": np.array([-1])}, setting.threads)

    def micro_batches(size: int, piece: Piece) -> Call:
        pairs = _pairs(piece)
        order = np.argsort([len(doc) for _, doc in pairs])
        sides = [_padded(pairs, part) for part in _parts(order, size)]
        calls, back = [graph.bind({"q": q, "doc": doc}, (len(q),)) for q, doc in sides], np.argsort(order)
        return lambda: np.concatenate([call() for call in calls])[back]

    for size in (1, 4, 8):
        prepare = functools.partial(micro_batches, size)
        yield Engine(f"FusedMatMul, sorted micro-batches of {size}", ("ragged",), prepare, pads_untimed=size > 1)


def _parts(order: Array, size: int) -> list[Array]:
    return np.split(order, range(size, len(order), size))


def _padded(pairs: list[tuple[Array, Array]], chosen: Array) -> tuple[Array, Array]:
    """No mask is needed: a query of zeros adds nothing, and a repeated row changes no maximum."""
    queries, documents = zip(*(pairs[at] for at in chosen), strict=True)
    rows, columns = max(map(len, queries)), max(map(len, documents))
    return (
        np.stack([np.pad(q, ((0, rows - len(q)), (0, 0))) for q in queries]),
        np.stack([np.pad(doc, ((0, columns - len(doc)), (0, 0)), "edge") for doc in documents]),
    )
