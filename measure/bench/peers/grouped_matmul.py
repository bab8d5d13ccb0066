"""Peers for grouped_matmul. Each group has its own weights, so sorting has nothing to merge."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.operators import GroupedMatmul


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


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    operator: GroupedMatmul = setting.operator
    weight, groups = setting.constants["weight"].transpose(0, 2, 1), range(operator.groups)
    # The loop is inside one graph: one call, and one thread pool.
    loop = Graph(
        [node("MatMul", [f"x{group}", f"weight{group}"], [f"out{group}"]) for group in groups],
        {f"x{group}": (np.float32, [None, operator.in_features]) for group in groups},
        {f"weight{group}": weight[group] for group in groups},
        setting.threads,
        [f"out{group}" for group in groups],
    )
    batched = Graph(
        [node("MatMul", ["x", "weight"], ["out"])],
        {"x": (np.float32, [operator.groups, None, operator.in_features])},
        {"weight": weight},
        setting.threads,
    )

    def each_group(piece: Piece) -> Call:
        x, cuts = piece.arrays["x"][0], piece.offsets[1:-1].tolist()
        inputs = {f"x{group}": rows for group, rows in enumerate(np.split(x, cuts))}
        return loop.bind(inputs, (len(x), operator.out_features), cuts)

    def padded(piece: Piece) -> Call:
        return batched.bind(piece.arrays, (*piece.arrays["x"].shape[:2], operator.out_features))

    yield Engine("a loop of MatMul in one graph", ("packed",), each_group)
    yield Engine("MatMul", ("padded",), padded)


def numpy(setting: Setting) -> Iterator[Engine]:
    views = setting.constants["weight"].transpose(0, 2, 1)

    for name, weight in (("matmul", views), ("matmul, transposed weights", np.ascontiguousarray(views))):

        def one_group(piece: Piece, weight: np.ndarray = weight) -> Call:
            return functools.partial(np.matmul, piece.arrays["x"][0], weight[piece.segments[0]])

        yield Engine(name, ("loop",), one_group)
