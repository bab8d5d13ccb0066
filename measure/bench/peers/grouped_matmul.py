"""Peers for grouped_matmul. Each group has its own weights, so sorting has nothing to merge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.operators import GroupedMatmul
from ragtune.runtime.arrays import Array


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.torch_linear import Product, TorchWeights

    weight = torch.from_numpy(setting.constants["weight"]).to(getattr(torch, setting.dtype))
    groups = [TorchWeights(matrix) for matrix in weight]
    transposed = weight.transpose(1, 2).contiguous()

    def one_group(product: Callable[[TorchWeights, int], Product], piece: Piece) -> Call:
        x = torch.from_numpy(piece.arrays["x"][0]).to(weight.dtype)
        return functools.partial(product(groups[piece.segments[0]], len(x)), x)

    def padded(piece: Piece) -> Call:
        return functools.partial(torch.bmm, torch.from_numpy(piece.arrays["x"]), transposed)

    def jagged(piece: Piece) -> Call:
        x, ends = torch.from_numpy(piece.arrays["x"][0]), torch.from_numpy(piece.offsets[1:].astype(np.int32))
        return functools.partial(torch._grouped_mm, x, transposed, ends)

    yield Engine("oneDNN, packed weights", ("loop",), functools.partial(one_group, TorchWeights.onednn))
    yield Engine("linear", ("loop",), functools.partial(one_group, TorchWeights.plain))
    yield Engine("MKL, packed weights", ("loop",), functools.partial(one_group, TorchWeights.mkl))
    yield Engine("grouped_mm", ("jagged",), jagged)
    yield Engine("bmm", ("padded",), padded)


def onnx_loop(setting: Setting, name: str, nodes: list[Any], weights: Mapping[str, Array]) -> Engine:
    """The loop is inside one graph: one call, and one thread pool. The nodes make `out0` from `x0`, and so on."""
    from measure.bench.peers.onnx_graph import Graph

    operator: GroupedMatmul = setting.operator
    kinds = {f"x{group}": (np.float32, [None, operator.in_features]) for group in range(operator.groups)}
    graph = Graph(nodes, kinds, weights, setting.threads, [f"out{group}" for group in range(operator.groups)])

    def prepare(piece: Piece) -> Call:
        x, cuts = piece.arrays["x"][0], piece.offsets[1:-1].tolist()
        return graph.bind(dict(zip(kinds, np.split(x, cuts), strict=True)), (len(x), operator.out_features), cuts)

    return Engine(name, ("packed",), prepare)


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    operator: GroupedMatmul = setting.operator
    weight, groups = setting.constants["weight"].transpose(0, 2, 1), range(operator.groups)
    batched = Graph(
        [node("MatMul", ["x", "weight"], ["out"])],
        {"x": (np.float32, [operator.groups, None, operator.in_features])},
        {"weight": weight},
        setting.threads,
    )

    def padded(piece: Piece) -> Call:
        return batched.bind(piece.arrays, (*piece.arrays["x"].shape[:2], operator.out_features))

    nodes = [node("MatMul", [f"x{group}", f"weight{group}"], [f"out{group}"]) for group in groups]
    weights = {f"weight{group}": weight[group] for group in groups}
    yield onnx_loop(setting, "a loop of MatMul in one graph", nodes, weights)
    yield Engine("MatMul", ("padded",), padded)


def numpy(setting: Setting) -> Iterator[Engine]:
    views = setting.constants["weight"].transpose(0, 2, 1)

    for name, weight in (("matmul", views), ("matmul, transposed weights", np.ascontiguousarray(views))):

        def one_group(piece: Piece, weight: np.ndarray = weight) -> Call:
            return functools.partial(np.matmul, piece.arrays["x"][0], weight[piece.segments[0]])

        yield Engine(name, ("loop",), one_group)
