"""Peers for the squared distance from each point to the nearest of another set.

Most use `‖x‖² + ‖y‖² - 2 x·y` without centring, as a user would. That cancels far from the origin.
"""

from __future__ import annotations

import functools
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
        {"i": "offsets", "j": "point_offsets", "d": SIZE},
        {"x": ["i", "d"], "y": ["j", "d"]},
        [f"out[i] = min(j, sum(d, {gap} * {gap}))"],
    )
    for gap in ("(x[i,d] - y[j,d])", "(y[j,d] - x[i,d])")
]
_CACHED_DISTANCES = 1 << 17
_FEWEST_ROWS = 64
_MOST_TREE_FEATURES = 8


def _operands(piece: Piece) -> Operands:
    arrays = piece.arrays
    inputs = {"x": (arrays["x"], arrays["offsets"]), "y": (arrays["y"], arrays["point_offsets"])}
    return Operands(inputs, arrays["offsets"], ())


def _block_rows(points: int) -> int:
    return max(_CACHED_DISTANCES // points, _FEWEST_ROWS)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    from measure.bench.peers.micro_batches import Dense, looped, micro_batched

    def expanded(x: Any, y: Any) -> Any:
        return torch.baddbmm((y * y).sum(2)[:, None], x, y.mT, alpha=-2).amin(2).add_((x * x).sum(2))

    def in_blocks(x: Any, y: Any) -> Any:
        """`‖y‖²` is one more feature, so the product is all that touches the distances before their minimum."""
        points = torch.cat([-2 * y.mT, (y * y).sum(2)[:, None]], 1)
        blocks = torch.nn.functional.pad(x, (0, 1), value=1).split(_block_rows(len(y) * y.shape[1]), 1)
        return torch.cat([torch.bmm(block, points).amin(2) for block in blocks], 1).add_((x * x).sum(2))

    for dense in (Dense("baddbmm and amin", expanded), Dense("bmm and amin in blocks", in_blocks)):
        yield looped(dense, _operands)
        yield from micro_batched(dense, _operands)
    yield looped(Dense("cdist and amin", lambda x, y: torch.cdist(x, y).amin(2).square_()), _operands)


def numpy(setting: Setting) -> Iterator[Engine]:
    def in_blocks(x: Array, y: Array) -> Array:
        points = np.vstack([-2 * y.T, np.einsum("jd,jd->j", y, y)])
        queries, rows = np.hstack([x, np.ones((len(x), 1), np.float32)]), _block_rows(len(y))
        nearest = [(queries[start : start + rows] @ points).min(1) for start in range(0, len(x), rows)]
        out: Array = np.concatenate(nearest) + np.einsum("id,id->i", x, x)
        return out

    def by_columns(x: Array, y: Array) -> Array:
        """The minimum of whole rows needs no reduction within a vector."""
        distances = y @ (-2 * x.T)
        distances += np.einsum("jd,jd->j", y, y)[:, None]
        out: Array = distances.min(0) + np.einsum("id,id->i", x, x)
        return out

    yield numpy_loop("matmul and min down columns", _operands, by_columns)
    yield numpy_loop("matmul and min in blocks", _operands, in_blocks)


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.spatial import KDTree

    def tree(workers: int, x: Array, y: Array) -> Any:
        return KDTree(y, balanced_tree=False, compact_nodes=False).query(x, workers=workers)[0] ** 2

    if setting.found.size("d") <= _MOST_TREE_FEATURES:
        for workers in sorted({1, setting.threads}):
            yield numpy_loop(f"KDTree, workers={workers}", _operands, functools.partial(tree, workers))


def onnxruntime(setting: Setting) -> Iterator[Engine]:
    from measure.bench.peers.onnx_graph import Graph, node

    nodes = [
        *(node("ReduceSumSquare", [name, "last"], [f"{name}_norms"], keepdims=0) for name in "xy"),
        node("Gemm", ["x", "y", "y_norms"], ["distances"], transB=1, alpha=-2.0),
        node("ReduceMin", ["distances", "last"], ["nearest"], keepdims=0),
        node("Add", ["nearest", "x_norms"], ["out"]),
    ]
    inputs = dict.fromkeys("xy", (np.float32, [None, setting.found.size("d")]))
    yield loop("Gemm and ReduceMin", _operands, Graph(nodes, inputs, {"last": np.array([1])}, setting.threads).bind)
