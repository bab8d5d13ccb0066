"""Peers for adding rows into a table that all segments share. Each starts from zeros, which is timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.patterns import SIZE, TABLE, Pattern
from ragtune.runtime.arrays import Array

_COLUMN = {"dims": ["e"], "index_into": "n"}
PATTERNS = [
    Pattern({"e": "offsets", "n": TABLE, "d": SIZE}, {"x": ["e", "d"], "col": _COLUMN}, ["out[col[e],d] += x[e,d]"]),
    Pattern({"e": "offsets", "n": TABLE}, {"x": ["e"], "col": _COLUMN}, ["out[col[e]] += x[e]"]),
]


def _operands(setting: Setting, piece: Piece) -> tuple[Array, Array, tuple[int, ...]]:
    """The rows, their places, and the result's shape. A benchmark's table has its typical size."""
    x = piece.arrays["x"]
    return x, piece.arrays["col"], (setting.found.size("n"), *x.shape[1:])


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    def index_add(x: Any, col: Any, shape: tuple[int, ...]) -> Any:
        return x.new_zeros(shape).index_add_(0, col, x)

    def scatter_add(x: Any, col: Any, shape: tuple[int, ...]) -> Any:
        """For an index that is expanded, it sorts the rows and shares the table among its threads."""
        return x.new_zeros(shape).scatter_add_(0, col if x.ndim == 1 else col[:, None].expand_as(x), x)

    def sorted_bags(x: Any, col: Any, shape: tuple[int, ...]) -> Any:
        counts = col.bincount(minlength=shape[0])
        return torch.nn.functional.embedding_bag(
            col.argsort(), x.view(len(x), -1), counts.cumsum(0) - counts, mode="sum"
        )

    def prepare(compute: Callable[..., Any], piece: Piece) -> Call:
        x, col, shape = _operands(setting, piece)
        return functools.partial(compute, torch.from_numpy(x), torch.from_numpy(col), shape)

    yield Engine("index_add_", ("ragged",), functools.partial(prepare, index_add))
    yield Engine("scatter_add_", ("ragged",), functools.partial(prepare, scatter_add))
    yield Engine("argsort and embedding_bag", ("ragged",), functools.partial(prepare, sorted_bags))


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.sparse import csc_array

    def product(piece: Piece) -> Call:
        x, col, shape = _operands(setting, piece)
        compressed = np.ones(len(x), np.float32), col.astype(np.int32), np.arange(len(x) + 1, dtype=np.int32)
        matrix = csc_array(compressed, shape=(shape[0], len(x)))
        return lambda: matrix @ x

    yield Engine("CSC product", ("ragged",), product)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    features = setting.found.size("d")
    inputs = {name: (np.int64 if name == "col" else np.float32, [None, None]) for name in ("zeros", "col", "x")}

    def prepare(graph: Graph, width: int, piece: Piece) -> Call:
        x, col, (rows, *_) = _operands(setting, piece)
        zeros = np.zeros((rows, features), np.float32)
        return graph.bind(
            {"zeros": zeros, "col": col[:, None].repeat(width, 1), "x": x.reshape(-1, features)}, zeros.shape
        )

    # On more threads, ScatterND loses some of the additions to a row that is named twice.
    for kind, width, threads in (("ScatterND", 1, 1), ("ScatterElements", features, setting.threads)):
        graph = Graph([node(kind, list(inputs), ["out"], reduction="add")], inputs, {}, threads)
        yield Engine(kind, ("ragged",), functools.partial(prepare, graph, width))
