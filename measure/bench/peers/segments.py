"""Peers for segment_reduce and segment_softmax, and for the expressions that spell them out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting, spans
from measure.bench.peers.operands import Operands
from measure.bench.peers.patterns import SIZE, Match, Pattern
from ragtune.operators import SegmentReduce, SegmentSoftmax
from ragtune.runtime.arrays import Array

_LAYOUTS = ("loop", "sorted", "padded")
_MOST_BINCOUNT_FEATURES = 4
_EXTREMES: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}


def _reduction(reduce: Any, found: Match) -> SegmentReduce:
    return SegmentReduce(kind="segment_reduce", features=found.size("d"), reduce=reduce)


def _softmax(found: Match) -> SegmentSoftmax:
    return SegmentSoftmax(kind="segment_softmax", features=found.size("d"))


_pattern = functools.partial(Pattern, {"i": "offsets", "d": SIZE}, {"x": ["i", "d"]})
PATTERNS = [
    _pattern(["out[i,d] = softmax(i, x[i,d])"], builtin=_softmax),
    *(
        _pattern([f"out[b,d] = {reduce}(i, x[i,d])"], builtin=functools.partial(_reduction, reduce))
        for reduce in ("sum", "mean", "max", "min")
    ),
]


def _owners(piece: Piece) -> Array:
    """Each row's segment."""
    return piece.segments.repeat(piece.lengths)


def _weights(piece: Piece, reduce: str) -> Array:
    """Each row's share of its segment's result."""
    return (1 / piece.lengths[_owners(piece)] if reduce == "mean" else np.ones(piece.offsets[-1])).astype(np.float32)


def _masked(piece: Piece) -> Array:
    """Padding that a softmax gives no weight."""
    real = np.arange(piece.lengths.max()) < piece.lengths[:, None]
    return np.where(real[..., None], piece.arrays["x"], -np.inf) if piece.is_padded else piece.arrays["x"]


def _pytorch_softmax() -> Iterator[Engine]:
    import torch

    from measure.bench.peers.micro_batches import Dense, micro_batched

    def operands(piece: Piece) -> Operands:
        x = piece.arrays["x"]
        return Operands({"x": (x, piece.offsets)}, piece.offsets, x.shape[1:])

    def in_steps(x: Any) -> Any:
        weights = (x - x.amax(1, keepdim=True)).exp_()
        return weights.mul_(weights.sum(1, keepdim=True).reciprocal_())

    def rows_first(x: Any, bias: Any) -> Any:
        """The segments are then in the vector lanes."""
        return (x if bias is None else x + bias[..., None]).transpose(0, 1).softmax(0).transpose(0, 1)

    def packed(piece: Piece) -> Call:
        x, offsets, owners = map(torch.from_numpy, (piece.arrays["x"], piece.offsets, _owners(piece)))
        rows = torch.arange(len(x))

        def call() -> Any:
            maxima = torch.segment_reduce(x, "max", offsets=offsets, unsafe=True)
            weights = (x - maxima.index_select(0, owners)).exp_()
            totals = torch.nn.functional.embedding_bag(rows, weights, offsets, mode="sum", include_last_offset=True)
            return weights.div_(totals.index_select(0, owners))

        return call

    yield Engine("segment_reduce, exp and embedding_bag", ("ragged",), packed)
    yield Engine("softmax", _LAYOUTS, lambda piece: functools.partial(torch.from_numpy(_masked(piece)).softmax, 1))
    yield Engine(
        "amax, exp and sum", ("loop",), lambda piece: functools.partial(in_steps, torch.from_numpy(_masked(piece)))
    )
    yield from micro_batched(Dense("softmax", rows_first, takes_bias=True), operands)


def _numpy_softmax(piece: Piece) -> Call:
    x, lengths = piece.arrays["x"], piece.lengths[piece.lengths > 0]
    starts, owners = np.cumsum(lengths) - lengths, np.arange(len(lengths)).repeat(lengths)

    def call() -> Array:
        weights: Array = x - np.maximum.reduceat(x, starts).take(owners, 0)
        np.exp(weights, out=weights)
        weights /= np.add.reduceat(weights, starts).take(owners, 0)
        return weights

    return call


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    if setting.operator.kind == "segment_softmax":
        yield from _pytorch_softmax()
        return
    reduce = setting.operator.reduce

    def bags(piece: Piece) -> Call:
        x, starts = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.offsets[:-1])
        return functools.partial(torch.nn.functional.embedding_bag, torch.arange(len(x)), x, starts, mode=reduce)

    def segments(piece: Piece) -> Call:
        x, offsets = torch.from_numpy(piece.arrays["x"]), torch.from_numpy(piece.offsets)
        fold = functools.partial(torch.segment_reduce, x, reduce, offsets=offsets, unsafe=True)
        empty = torch.from_numpy(np.flatnonzero(piece.lengths == 0))
        return (lambda: fold().index_fill_(0, empty, 0)) if len(empty) and reduce != "sum" else fold

    def loop(piece: Piece) -> Call:
        parts = [torch.from_numpy(piece.arrays["x"][rows]) for rows in spans(piece.offsets)]
        function = getattr(torch, f"a{reduce}" if reduce in _EXTREMES else reduce)
        return lambda: [function(part, 0) for part in parts]

    def scatter(piece: Piece) -> Call:
        x, owners = torch.from_numpy(piece.arrays["x"]).squeeze(1), torch.from_numpy(_owners(piece))
        return lambda: x.new_zeros(len(piece.lengths), *x.shape[1:]).index_add_(0, owners, x)

    if reduce != "min":
        yield Engine("embedding_bag", ("ragged",), bags)
    yield Engine("segment_reduce", ("ragged",), segments)
    if reduce == "sum":
        yield Engine("index_add_", ("ragged",), scatter)
    yield Engine(f"a loop of {reduce}", ("ragged",), loop)


def numpy(setting: Setting) -> Iterator[Engine]:
    if setting.operator.kind == "segment_softmax":
        yield Engine("reduceat and exp", ("ragged",), _numpy_softmax)
        return
    reduce = setting.operator.reduce

    def reduceat(piece: Piece) -> Call:
        function = _EXTREMES.get(reduce, np.add)
        total = functools.partial(function.reduceat, piece.arrays["x"], piece.offsets[:-1])
        counts = piece.lengths[:, None].astype(np.float32)
        return (lambda: total() / counts) if reduce == "mean" else total

    def products(piece: Piece) -> Call:
        parts = [piece.arrays["x"][rows] for rows in spans(piece.offsets)]
        weights = [np.full(len(part), 1 / max(len(part), 1) if reduce == "mean" else 1, np.float32) for part in parts]
        return lambda: list(map(np.dot, weights, parts))

    def bincount(piece: Piece) -> Call:
        owners, columns = _owners(piece), list(piece.arrays["x"].T)
        return lambda: np.stack([np.bincount(owners, column, len(piece.lengths)) for column in columns], 1)

    yield Engine("reduceat", ("ragged",), reduceat)
    if reduce == "sum" and setting.operator.features <= _MOST_BINCOUNT_FEATURES:
        yield Engine("bincount", ("ragged",), bincount)
    if reduce not in _EXTREMES:
        yield Engine("a loop of BLAS gemv", ("ragged",), products)


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.sparse import csr_array

    def product(piece: Piece) -> Call:
        x = piece.arrays["x"]
        compressed = _weights(piece, setting.operator.reduce), np.arange(len(x), dtype=np.int32)
        matrix = csr_array((*compressed, piece.offsets.astype(np.int32)), shape=(len(piece.lengths), len(x)))
        return lambda: matrix @ x

    if setting.operator.kind == "segment_reduce" and setting.operator.reduce not in _EXTREMES:
        yield Engine("CSR product", ("ragged",), product)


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
