"""Peers for the expressions in examples/, at any sizes. No library computes an arbitrary expression."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting, spans
from ragtune.runtime.arrays import Array

_LATE_INTERACTION = "s[i,j]=sum(d,q[i,d]*doc[j,d]);best[i]=max(j,s[i,j]);out[b]=sum(i,best[i])"
_NEIGHBOUR_SUM = "out[b,d]=sum(e,x[col[e],d])"


def _computes(setting: Setting, statements: str) -> bool:
    return ";".join(setting.operator.compute).replace(" ", "") == statements


def _pairs(setting: Setting, piece: Piece) -> list[tuple[Array, Array]]:
    queries, documents = (spans(piece.arrays[setting.operator.dims[index]]) for index in "ij")
    return [(piece.arrays["q"][i], piece.arrays["doc"][j]) for i, j in zip(queries, documents, strict=True)]


def _edges(setting: Setting, piece: Piece) -> tuple[Array, Array, Array]:
    """The features, and the graph's compressed rows in 32 bits, which is quickest."""
    features = {**setting.constants, **piece.arrays}["x"]
    return features, piece.arrays["col"].astype(np.int32), piece.offsets.astype(np.int32)


def numpy(setting: Setting) -> Iterator[Engine]:
    def loop(piece: Piece) -> Call:
        pairs = _pairs(setting, piece)
        return lambda: np.array([(q @ doc.T).max(1).sum() for q, doc in pairs])

    if _computes(setting, _LATE_INTERACTION):
        yield Engine("a loop of matmul, max and sum", ("ragged",), loop)


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.sparse import csr_array

    def product(piece: Piece) -> Call:
        x, col, offsets = _edges(setting, piece)
        graph = csr_array((np.ones(len(col), np.float32), col, offsets), shape=(len(offsets) - 1, len(x)))
        return lambda: graph @ x

    if _computes(setting, _NEIGHBOUR_SUM):
        yield Engine("CSR product", ("ragged",), product)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    def loop(piece: Piece) -> Call:
        pairs = [(torch.from_numpy(q), torch.from_numpy(doc).T) for q, doc in _pairs(setting, piece)]
        return lambda: [torch.mm(q, doc).amax(1).sum() for q, doc in pairs]

    def micro_batches(size: int, piece: Piece) -> Call:
        pairs = _pairs(setting, piece)
        order = np.argsort([len(doc) for _, doc in pairs])
        batches = [[torch.from_numpy(side) for side in _padded(pairs, part)] for part in _parts(order, size)]
        back = torch.from_numpy(np.argsort(order))
        return lambda: torch.cat([torch.bmm(q, doc.mT).amax(2).sum(1) for q, doc in batches])[back]

    def sparse(reduce: bool, piece: Piece) -> Call:
        x, col, offsets = map(torch.from_numpy, _edges(setting, piece))
        graph = torch.sparse_csr_tensor(offsets, col, torch.ones(len(col)), (len(offsets) - 1, len(x)))
        return functools.partial(torch.sparse.mm, graph, x, *(["sum"] if reduce else []))

    def bags(piece: Piece) -> Call:
        x, col, offsets = map(torch.from_numpy, _edges(setting, piece))
        return functools.partial(
            torch.nn.functional.embedding_bag, col, x, offsets, mode="sum", include_last_offset=True
        )

    if _computes(setting, _LATE_INTERACTION):
        yield Engine("a loop of mm, amax and sum", ("ragged",), loop)
        for size in (4, 8, 32):
            yield Engine(f"bmm, sorted micro-batches of {size}", ("ragged",), functools.partial(micro_batches, size))
    if _computes(setting, _NEIGHBOUR_SUM):
        yield Engine("CSR product", ("ragged",), functools.partial(sparse, False))
        yield Engine("CSR product that reduces", ("ragged",), functools.partial(sparse, True))
        yield Engine("embedding_bag", ("ragged",), bags)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    if not _computes(setting, _LATE_INTERACTION):
        return
    nodes = [
        node("FusedMatMul", ["q", "doc"], ["s"], domain="com.microsoft", transB=1),
        node("ReduceMax", ["s", "last"], ["best"], keepdims=0),
        node("ReduceSum", ["best", "last"], ["out"], keepdims=0),
    ]
    inputs = dict.fromkeys(("q", "doc"), (np.float32, [None] * 3))
    graph = Graph(nodes, inputs, {"last": np.array([-1])}, setting.threads)

    def micro_batches(size: int, piece: Piece) -> Call:
        pairs = _pairs(setting, piece)
        order = np.argsort([len(doc) for _, doc in pairs])
        sides = [_padded(pairs, part) for part in _parts(order, size)]
        calls, back = [graph.bind({"q": q, "doc": doc}, (len(q),)) for q, doc in sides], np.argsort(order)
        return lambda: np.concatenate([call() for call in calls])[back]

    for size in (1, 4, 8):
        yield Engine(
            f"FusedMatMul, sorted micro-batches of {size}", ("ragged",), functools.partial(micro_batches, size)
        )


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
