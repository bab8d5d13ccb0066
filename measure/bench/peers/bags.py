"""Peers for embedding_bag, and for the expressions that spell it out, such as a graph's neighbour sum."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.patterns import SIZE, TABLE, Match, Pattern
from ragtune.operators import EmbeddingBag
from ragtune.runtime.arrays import Array


def _bag(reduce: Any, weighted: bool, found: Match) -> EmbeddingBag:
    # No peer reads the sizes, and an expression's may be past a built-in operator's limits.
    return EmbeddingBag(kind="embedding_bag", features=1, rows=1, reduce=reduce, weighted=weighted)


PATTERNS = [
    Pattern(
        {"e": "offsets", "n": TABLE, "d": SIZE},
        {"table": ["n", "d"], "indices": {"dims": ["e"], "index_into": "n"}, **weights},
        [f"out[b,d] = {reduce}(e, {'weights[e] * ' if weights else ''}table[indices[e],d])"],
        builtin=functools.partial(_bag, reduce, bool(weights)),
    )
    for reduce in ("sum", "mean", "max", "min")
    for weights in ({}, {"weights": ["e"]})
]


def _compressed_rows(setting: Setting, piece: Piece) -> tuple[Array, Array, Array, Array]:
    """The table, and a sparse matrix's values, columns and offsets. 32 bits are quickest."""
    arrays = setting.arrays(piece)
    weights = arrays.get("weights", np.ones(len(arrays["indices"]), np.float32))
    return arrays["table"], weights, arrays["indices"].astype(np.int32), piece.offsets.astype(np.int32)


def _summed(setting: Setting, piece: Piece, total: Call, convert: Any = np.asarray) -> Call:
    """A call that gives sums, as one that gives what the operator asks for."""
    counts = convert(np.maximum(piece.lengths, 1).astype(np.float32)[:, None])
    return (lambda: total() / counts) if setting.operator.reduce == "mean" else total


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.sparse import csr_array

    def product(piece: Piece) -> Call:
        table, weights, ids, offsets = _compressed_rows(setting, piece)
        matrix = csr_array((weights, ids, offsets), shape=(len(offsets) - 1, len(table)))
        return _summed(setting, piece, lambda: matrix @ table)

    if setting.operator.reduce in ("sum", "mean"):
        yield Engine("CSR product", ("ragged",), product)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    operator: EmbeddingBag = setting.operator
    adds = operator.reduce in ("sum", "mean")

    def sparse(reduces: bool, piece: Piece) -> Call:
        table, weights, ids, offsets = map(torch.from_numpy, _compressed_rows(setting, piece))
        matrix = torch.sparse_csr_tensor(offsets, ids, weights, (len(offsets) - 1, len(table)))
        if reduces:
            return functools.partial(torch.sparse.mm, matrix, table, operator.reduce if adds else f"a{operator.reduce}")
        return _summed(setting, piece, functools.partial(torch.sparse.mm, matrix, table), torch.from_numpy)

    def bags(piece: Piece) -> Call:
        table, weights, ids, offsets = map(torch.from_numpy, _compressed_rows(setting, piece))
        bag = functools.partial(torch.nn.functional.embedding_bag, ids, table, offsets, include_last_offset=True)
        if not operator.weighted:
            return functools.partial(bag, mode=operator.reduce)
        return _summed(setting, piece, functools.partial(bag, mode="sum", per_sample_weights=weights), torch.from_numpy)

    if adds or (operator.reduce == "max" and not operator.weighted):
        yield Engine("embedding_bag", ("ragged",), bags)
    if adds:
        yield Engine("CSR product", ("ragged",), functools.partial(sparse, False))
    yield Engine("CSR product that reduces", ("ragged",), functools.partial(sparse, True))
