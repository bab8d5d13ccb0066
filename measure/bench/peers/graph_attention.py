"""Peers for graph attention (GAT). A segment is a node, and its rows are the edges that end there.

What follows from the graph alone is made untimed, since a model's layers share it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.patterns import SIZE, TABLE, Pattern

_LEAKY_RELUS = {
    "maximum({z}, slope * {z})": lambda found: found.numbers["slope"] <= 1,
    "maximum({z}, 0) + slope * minimum({z}, 0)": lambda found: True,
    **{f"where({{z}} {sign} 0, {{z}}, slope * {{z}})": lambda found: True for sign in (">", ">=")},
    **{f"where({{z}} {sign} 0, slope * {{z}}, {{z}})": lambda found: True for sign in ("<", "<=")},
}
PATTERNS = [
    Pattern(
        {"e": "offsets", "n": TABLE, "h": SIZE, "d": SIZE},
        {
            "x": ["n", "h", "d"],
            "a_src": ["n", "h"],
            "a_dst": ["b", "h"],
            "src": {"dims": ["e"], "index_into": "n"},
            "slope": [],
        },
        [
            "z[e,h] = a_src[src[e],h] + a_dst[b,h]",
            f"p[e,h] = softmax(e, {leaky_relu.format(z='z[e,h]')})",
            "out[b,h,d] = sum(e, p[e,h] * x[src[e],h,d])",
        ],
        condition=condition,
    )
    for leaky_relu, condition in _LEAKY_RELUS.items()
]


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch
    from torch.nn.functional import embedding_bag, leaky_relu_

    slope, heads = setting.found.numbers["slope"], setting.found.size("h")

    def operands(piece: Piece) -> tuple[Any, Any, Any, Call]:
        """The nodes' features, each edge's two ends, and a call that gives the scores."""
        arrays = setting.arrays(piece)
        x, a_src, a_dst, src = (torch.from_numpy(arrays[name]) for name in ("x", "a_src", "a_dst", "src"))
        dst = torch.from_numpy(piece.segments.repeat(piece.lengths))
        return x, src, dst, lambda: leaky_relu_(a_src.index_select(0, src).add_(a_dst.index_select(0, dst)), slope)

    def scatter_form(by_index_add: bool, piece: Piece) -> Call:
        """As PyTorch Geometric's `GATConv` computes it, but in place wherever it can be."""
        (x, src, dst, scores_of), nodes = operands(piece), len(piece.lengths)

        def sums(rows: Any) -> Any:
            zeros = rows.new_zeros(nodes, rows.shape[1])
            return (
                zeros.index_add_(0, dst, rows)
                if by_index_add
                else zeros.scatter_add_(0, dst[:, None].expand_as(rows), rows)
            )

        def call() -> Any:
            scores = scores_of()
            places = dst[:, None].expand_as(scores)
            maxima = scores.new_zeros(nodes, heads).scatter_reduce_(0, places, scores, "amax", include_self=False)
            weights = scores.sub_(maxima.index_select(0, dst)).exp_()
            weights.div_(sums(weights).index_select(0, dst))
            return sums(x.index_select(0, src).mul_(weights[..., None]).flatten(1))

        return call

    def sparse_form(product: Callable[[Any, Any, Any, Any], Any], piece: Piece) -> Call:
        """No edge's message is stored. The matrix has a row for each node and head, and so has the table."""
        (x, src, dst, scores_of), offsets = operands(piece), torch.from_numpy(piece.offsets)
        rows = (dst[:, None] * heads + torch.arange(heads)).flatten()
        order, table = rows.argsort(stable=True), x.flatten(0, 1)
        columns = (src[:, None] * heads + torch.arange(heads)).flatten()[order].int()
        starts = torch.from_numpy(np.concatenate([[0], piece.lengths.repeat(heads).cumsum()])).int()
        edges = torch.arange(len(src))

        def call() -> Any:
            scores = scores_of()
            maxima = torch.segment_reduce(scores, "max", offsets=offsets, unsafe=True)
            weights = scores.sub_(maxima.index_select(0, dst)).exp_()
            totals = embedding_bag(edges, weights, offsets, mode="sum", include_last_offset=True)
            shares = weights.div_(totals.index_select(0, dst)).view(-1).index_select(0, order)
            return product(starts, columns, shares, table)

        return call

    def bags(starts: Any, columns: Any, shares: Any, table: Any) -> Any:
        return embedding_bag(columns, table, starts, mode="sum", per_sample_weights=shares, include_last_offset=True)

    def csr(starts: Any, columns: Any, shares: Any, table: Any) -> Any:
        return torch.sparse.mm(
            torch.sparse_csr_tensor(starts, columns, shares, (len(starts) - 1, len(table))), table, "sum"
        )

    yield Engine("segment_reduce and embedding_bag", ("ragged",), functools.partial(sparse_form, bags))
    yield Engine("segment_reduce and a CSR product", ("ragged",), functools.partial(sparse_form, csr))
    yield Engine("scatter form, with scatter_add_", ("ragged",), functools.partial(scatter_form, False))
    yield Engine("scatter form, with index_add_", ("ragged",), functools.partial(scatter_form, True))
