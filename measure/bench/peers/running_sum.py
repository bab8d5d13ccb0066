"""Peers for a running sum down each segment."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.operands import Operands, loop, numpy_loop
from measure.bench.peers.patterns import SIZE, Pattern

PATTERNS = [
    Pattern({"i": "offsets", "j": "offsets", "d": SIZE}, {"x": ["j", "d"]}, ["out[i,d] = sum(j, x[j,d], j <= i)"]),
    Pattern({"i": "offsets", "j": "offsets"}, {"x": ["j"]}, ["out[i] = sum(j, x[j], j <= i)"]),
]
_CHUNK = 16


def _operands(setting: Setting, piece: Piece) -> Operands:
    features = setting.found.size("d")
    return Operands({"x": (piece.arrays["x"].reshape(-1, features), piece.offsets)}, piece.offsets, (features,))


def numpy(setting: Setting) -> Iterator[Engine]:
    yield numpy_loop("cumsum", functools.partial(_operands, setting), np.add.accumulate)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.micro_batches import Dense, looped, micro_batched

    operands, triangle = functools.partial(_operands, setting), torch.ones(_CHUNK, _CHUNK).tril()

    def chunked(x: Any) -> Any:
        """PyTorch's `cumsum` adds one value at a time, and a product by a triangle of ones uses whole vectors."""
        length = x.shape[1]
        sums = triangle @ torch.nn.functional.pad(x, (0, 0, 0, -length % _CHUNK)).unflatten(1, (-1, _CHUNK))
        sums[:, 1:] += sums[:, :-1, -1:].cumsum(1)
        return sums.flatten(1, 2)[:, :length]

    def whole_batch(piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"].reshape(-1, setting.found.size("d")))
        starts = torch.from_numpy(piece.offsets[:-1].repeat(piece.lengths))

        def call() -> Any:
            totals = x.new_zeros(len(x) + 1, x.shape[1])
            torch.cumsum(x, 0, out=totals[1:])
            return totals[1:].sub_(totals.index_select(0, starts))

        return call

    yield Engine("one cumsum, less each segment's start", ("ragged",), whole_batch)
    for dense in (Dense("cumsum", lambda x: x.cumsum(1)), Dense("products by a triangle", chunked)):
        yield looped(dense, operands)
        yield from micro_batched(dense, operands)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    inputs = {"x": (np.float32, [None, setting.found.size("d")])}
    graph = Graph([node("CumSum", ["x", "axis"], ["out"])], inputs, {"axis": np.array(0)}, setting.threads)
    yield loop("CumSum", functools.partial(_operands, setting), graph.bind)
