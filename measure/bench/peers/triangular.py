"""Peers for triangular operators. Unpacking a triangle into a square is not timed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine, Setting
from ragtune.runtime.arrays import Array


def _operands(setting: Setting, piece: Piece) -> tuple[Array, Array, Array]:
    a, b, side = piece.arrays["a"], piece.arrays["b"], int(piece.lengths[0])
    if setting.operator.kind != "trmm":
        return a, b, np.empty_like(a)
    square = np.zeros((side, side), np.float32)
    square[np.tril_indices(side)] = a
    return square, b.reshape(side, side), np.empty_like(square)


def scipy(setting: Setting) -> Iterator[Engine]:
    from scipy.linalg.blas import strmm

    def prepare(piece: Piece) -> Call:
        a, b, out = _operands(setting, piece)

        def call() -> Array:
            # BLAS overwrites b, so a result beside it takes a copy. Row-major a @ b is column-major b.T @ a.T.
            out[...] = b
            strmm(1.0, a.T, out.T, side=1, lower=0, overwrite_b=True)
            return out

        return call

    if setting.operator.kind == "trmm":
        yield Engine("BLAS strmm", ("ragged",), prepare)


def numpy(setting: Setting) -> Iterator[Engine]:
    function = {"trmm": np.matmul, "tradd": np.add, "trmul": np.multiply}[setting.operator.kind]
    yield Engine(function.__name__, ("ragged",), lambda piece: functools.partial(function, *_operands(setting, piece)))


def pytorch(setting: Setting) -> Iterator[Engine]:
    import torch

    name = {"trmm": "mm", "tradd": "add", "trmul": "mul"}[setting.operator.kind]

    def prepare(piece: Piece) -> Call:
        a, b, out = map(torch.from_numpy, _operands(setting, piece))
        return functools.partial(getattr(torch, name), a, b, out=out)

    yield Engine(name, ("ragged",), prepare)
