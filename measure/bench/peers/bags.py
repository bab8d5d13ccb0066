"""Peers for a sum of a table's rows, with or without weights: embedding bags, and a graph's neighbour sum."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from measure.bench.peers.patterns import SIZE, TABLE, Pattern
from ragtune.runtime.arrays import Array

_DIMS = {"e": "offsets", "n": TABLE, "d": SIZE}
_INPUTS = {"table": ["n", "d"], "ids": {"dims": ["e"], "index_into": "n"}}
PATTERNS = [
    Pattern(_DIMS, _INPUTS, ["out[b,d] = sum(e, table[ids[e],d])"]),
    Pattern(_DIMS, {**_INPUTS, "weight": ["e"]}, ["out[b,d] = sum(e, weight[e] * table[ids[e],d])"]),
]


def _compressed_rows(setting: Setting, piece: Piece) -> tuple[Array, Array, Array, Array]:
    """The table, and a sparse matrix's values, columns and offsets. 32 bits are quickest."""
    arrays = setting.arrays(piece)
    weights = arrays.get("weight", np.ones(len(arrays["ids"]), np.float32))
    return arrays["table"], weights, arrays["ids"].astype(np.int32), piece.offsets.astype(np.int32)


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.sparse import csr_array

    def product(piece: Piece) -> Call:
        table, weights, ids, offsets = _compressed_rows(setting, piece)
        matrix = csr_array((weights, ids, offsets), shape=(len(offsets) - 1, len(table)))
        return lambda: matrix @ table

    yield Engine("CSR product", ("ragged",), product)


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    def sparse(reduce: bool, piece: Piece) -> Call:
        table, weights, ids, offsets = map(torch.from_numpy, _compressed_rows(setting, piece))
        matrix = torch.sparse_csr_tensor(offsets, ids, weights, (len(offsets) - 1, len(table)))
        return functools.partial(torch.sparse.mm, matrix, table, *(["sum"] if reduce else []))

    def bags(piece: Piece) -> Call:
        table, weights, ids, offsets = map(torch.from_numpy, _compressed_rows(setting, piece))
        given = weights if "weight" in piece.arrays else None
        return lambda: torch.nn.functional.embedding_bag(
            ids, table, offsets, mode="sum", per_sample_weights=given, include_last_offset=True
        )

    yield Engine("embedding_bag", ("ragged",), bags)
    yield Engine("CSR product", ("ragged",), functools.partial(sparse, False))
    yield Engine("CSR product that reduces", ("ragged",), functools.partial(sparse, True))
