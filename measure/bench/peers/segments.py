"""Peers for segment_reduce and segment_softmax."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting, spans
from ragtune.runtime.arrays import Array

_LAYOUTS = ("loop", "sorted", "padded")


def _masked(piece: Piece) -> Array:
    """Padding that a softmax gives no weight."""
    real = np.arange(piece.lengths.max()) < piece.lengths[:, None]
    return np.where(real[..., None], piece.arrays["x"], -np.inf) if piece.is_padded else piece.arrays["x"]


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    if setting.operator.kind == "segment_softmax":
        yield Engine("softmax", _LAYOUTS, lambda piece: functools.partial(torch.from_numpy(_masked(piece)).softmax, 1))
        return
    reduce = setting.operator.reduce

    def bags(piece: Piece) -> Call:
        x, starts = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.offsets[:-1])
        return functools.partial(torch.nn.functional.embedding_bag, torch.arange(len(x)), x, starts, mode=reduce)

    def segments(piece: Piece) -> Call:
        x, offsets = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.offsets)
        return functools.partial(torch.segment_reduce, x, reduce, offsets=offsets, unsafe=True)

    def loop(piece: Piece) -> Call:
        parts = [torch.from_numpy(piece.arrays["x"][rows]) for rows in spans(piece.offsets)]
        function = getattr(torch, reduce.replace("max", "amax"))
        return lambda: [function(part, 0) for part in parts]

    yield Engine("embedding_bag", ("ragged",), bags)
    yield Engine("segment_reduce", ("ragged",), segments)
    yield Engine(f"a loop of {reduce}", ("ragged",), loop)


def numpy(setting: Setting) -> Iterator[Engine]:
    if setting.operator.kind == "segment_softmax":
        return
    reduce = setting.operator.reduce

    def reduceat(piece: Piece) -> Call:
        function = np.maximum if reduce == "max" else np.add
        total = functools.partial(function.reduceat, piece.arrays["x"], piece.offsets[:-1])
        counts = piece.lengths[:, None].astype(np.float32)
        return (lambda: total() / counts) if reduce == "mean" else total

    def products(piece: Piece) -> Call:
        parts = [piece.arrays["x"][rows] for rows in spans(piece.offsets)]
        weights = [np.full(len(part), 1 / max(len(part), 1) if reduce == "mean" else 1, np.float32) for part in parts]
        return lambda: list(map(np.dot, weights, parts))

    yield Engine("reduceat", ("ragged",), reduceat)
    if reduce != "max":
        yield Engine("a loop of BLAS gemv", ("ragged",), products)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    operator = setting.operator
    inputs = {"x": (np.float32, [None, None, operator.features])}
    if operator.kind == "segment_softmax":
        graph = Graph([node("Softmax", ["x"], ["out"], axis=1)], inputs, {}, setting.threads)
        yield Engine("Softmax", _LAYOUTS, lambda piece: graph.bind({"x": _masked(piece)}, piece.arrays["x"].shape))
        return
    name = f"Reduce{operator.reduce.title()}"
    graph = Graph([node(name, ["x", "axes"], ["out"])], inputs, {"axes": np.array([1])}, setting.threads)

    def loop(piece: Piece) -> Call:
        shape = (1, 1, operator.features)
        calls = [graph.bind({"x": piece.arrays["x"][None, rows]}, shape) for rows in spans(piece.offsets)]
        return lambda: [call() for call in calls]

    yield Engine(f"a loop of {name}", ("ragged",), loop)
