"""Peers for vgemm: a loop of BLAS calls, each writing to memory that is there already."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.runtime.arrays import Array
from tuner.ops.samples import aligned_empty


def _products(piece: Piece) -> list[tuple[Array, Array, Array]]:
    m, n, k = (np.diff(piece.arrays[f"{side}_offsets"]) for side in "mnk")
    out = aligned_empty((int(m @ n),), np.dtype(np.float32))

    def matrices(flat: Array, rows: Array, columns: Array) -> list[Array]:
        parts = np.split(flat, np.cumsum(rows * columns)[:-1])
        return [part.reshape(shape) for part, *shape in zip(parts, rows, columns, strict=True)]

    a, b = piece.arrays["a"], piece.arrays["b"]
    return list(zip(matrices(a, m, k), matrices(b, k, n), matrices(out, m, n), strict=True))


def numpy(setting: Setting) -> Iterator[Engine]:
    def loop(piece: Piece) -> Call:
        products = _products(piece)
        return lambda: [np.matmul(a, b, out=out) for a, b, out in products]

    yield Engine("a loop of matmul", ("ragged",), loop)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    def loop(piece: Piece) -> Call:
        products = [tuple(map(torch.from_numpy, product)) for product in _products(piece)]
        return lambda: [torch.mm(a, b, out=out) for a, b, out in products]

    yield Engine("a loop of mm", ("ragged",), loop)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    matrix = (np.float32, [None, None])
    graph = Graph([node("MatMul", ["a", "b"], ["out"])], {"a": matrix, "b": matrix}, {}, setting.threads)

    def loop(piece: Piece) -> Call:
        calls = [graph.bind({"a": a, "b": b}, out.shape) for a, b, out in _products(piece)]
        return lambda: [call() for call in calls]

    yield Engine("a loop of MatMul", ("ragged",), loop)
