"""Peers for a low-rank adapter, with a pair of matrices for each segment."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Engine, Setting
from measure.bench.peers.operands import Operands, loop, numpy_loop
from measure.bench.peers.patterns import SIZE, Pattern
from ragtune.runtime.arrays import Array

PATTERNS = [
    Pattern(
        {"i": "offsets", **dict.fromkeys("krn", SIZE)},
        {"x": ["i", "k"], "down": down.split(","), "up": up.split(","), "scale": []},
        [f"out[i,n] = sum(r, sum(k, x[i,k] * down[{down}]) * up[{up}]) * scale"],
    )
    for down, up in itertools.product(("b,r,k", "b,k,r"), ("b,n,r", "b,r,n"))
]


def _operands(setting: Setting, rank_first: bool, piece: Piece) -> Operands:
    """`down` is `[b,k,r]` and `up` is `[b,r,n]`. With `rank_first` both are stored with the long side last, untimed."""
    inputs: dict[str, tuple[Array, Array | None]] = {"x": (piece.arrays["x"], piece.offsets)}
    for name in ("down", "up"):
        weights = setting.arrays(piece)[name]
        if setting.found.pattern.program.tensor(name).dims[1] != "r":
            weights = weights.swapaxes(1, 2)
        if rank_first:
            weights = np.ascontiguousarray(weights)
        inputs[name] = (weights.swapaxes(1, 2) if name == "down" else weights, None)
    return Operands(inputs, piece.offsets, (setting.found.size("n"),))


def _products(scale: float, x: Any, down: Any, up: Any) -> Any:
    low = x @ down
    return (low if scale == 1 else low * scale) @ up


def pytorch(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.micro_batches import Dense, looped, padded

    products = functools.partial(_products, setting.found.numbers["scale"])
    for rank_first, name in ((False, "two bmm"), (True, "two bmm with weights stored rank first")):
        operands = functools.partial(_operands, setting, rank_first)
        yield looped(Dense(name, products), operands)
        yield from padded(Dense(name, products), operands)


def numpy(setting: Setting) -> Iterator[Engine]:
    products = functools.partial(_products, setting.found.numbers["scale"])
    for rank_first, name in ((False, "two matmul"), (True, "two matmul with weights stored rank first")):
        yield numpy_loop(name, functools.partial(_operands, setting, rank_first), products)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    nodes = [
        node("Gemm", ["x", "down"], ["low"], transB=1, alpha=setting.found.numbers["scale"]),
        node("MatMul", ["low", "up"], ["out"]),
    ]
    graph = Graph(nodes, dict.fromkeys(("x", "down", "up"), (np.float32, [None, None])), {}, setting.threads)
    yield loop(
        "Gemm and MatMul with weights stored rank first",
        functools.partial(_operands, setting, True),
        lambda arrays, shape: graph.bind({**arrays, "down": arrays["down"].T}, shape),
    )
