"""The ways to run a PyTorch function of dense tensors on a ragged batch.

Whatever follows from the lengths alone (the order, gather indices, masks) is made untimed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from measure.bench.peers.operands import Operands, OperandsOf, loop
from ragtune.runtime.arrays import Array

_MICRO_BATCH_ROWS = (1024, 16384)
"""One that stays in the cache, and one that saves calls."""
_MOST_PADDING = 1.25


@dataclass(frozen=True)
class Dense:
    """A function whose operands and result start with an axis of segments. Padding repeats a segment's last row."""

    name: str
    compute: Callable[..., Tensor]
    zeroed: str = ""
    """An input that is padded with zeros instead."""
    takes_bias: bool = False
    """Its last argument is `[segments, longest]`: 0, and -inf at the last ragged input's padding."""
    scratch_bytes: Callable[[int, int], int] = lambda sequences, longest: 0


def looped(dense: Dense, operands_of: OperandsOf) -> Engine:
    def bind(arrays: dict[str, Array], shape: tuple[int, ...]) -> Call:
        tensors = [torch.from_numpy(array[None]) for array in arrays.values()]
        return functools.partial(dense.compute, *tensors, *([None] if dense.takes_bias else []))

    return loop(dense.name, operands_of, bind, dense.scratch_bytes)


def micro_batched(dense: Dense, operands_of: OperandsOf) -> Iterator[Engine]:
    for rows in _MICRO_BATCH_ROWS:
        name = f"{dense.name}, sorted micro-batches of {rows} rows"
        yield from _both_ways(name, dense, operands_of, functools.partial(_similar_lengths, rows))


def padded(dense: Dense, operands_of: OperandsOf) -> Iterator[Engine]:
    """The segments keep their order, so an input with a slice for each is not copied."""

    def everything(operands: Operands) -> list[Array]:
        return [np.flatnonzero(operands.has_work)] if operands.has_work.any() else []

    return _both_ways(f"{dense.name}, padded", dense, operands_of, everything)


def _similar_lengths(most_rows: int, operands: Operands) -> list[Array]:
    lengths = operands.lengths[-1]
    order = np.flatnonzero(operands.has_work)
    order = order[np.argsort(-lengths[order], kind="stable")]
    groups = []
    while len(order):
        longest = lengths[order[0]]
        candidates = order[: max(most_rows // longest, 1)]
        groups.append(candidates[lengths[candidates] * _MOST_PADDING >= longest])
        order = order[len(groups[-1]) :]
    return groups


def _both_ways(
    name: str, dense: Dense, operands_of: OperandsOf, grouping: Callable[[Operands], list[Array]]
) -> Iterator[Engine]:
    def prepare(pads_untimed: bool, piece: Piece) -> Call:
        operands = operands_of(piece)
        batches = [_MicroBatch(dense, operands, segments) for segments in grouping(operands)]
        pack = _Packer(operands, batches)
        if not pads_untimed:
            return lambda: pack(dense.compute(*batch.gather()) for batch in batches)
        gathered = [batch.gather() for batch in batches]
        return lambda: _PackedLater(pack, [dense.compute(*tensors) for tensors in gathered])

    yield Engine(name, ("ragged",), functools.partial(prepare, False), dense.scratch_bytes)
    yield Engine(f"{name}, copied untimed", ("ragged",), functools.partial(prepare, True), dense.scratch_bytes, True)


def _rows(offsets: Array | None, segments: Array) -> tuple[Array, Array]:
    """The rows that a padded tensor is made of, and which of them are padding."""
    if offsets is None:
        return segments, np.zeros(len(segments), bool)
    starts, ends = offsets[segments, None], offsets[segments + 1, None]
    rows = starts + np.arange((ends - starts).max())
    return np.minimum(rows, ends - 1), rows >= ends


class _MicroBatch:
    def __init__(self, dense: Dense, operands: Operands, segments: Array) -> None:
        self.segments = segments
        self._gathers: list[Callable[[], Tensor | None]] = []
        bias = None
        for name, (values, offsets) in operands.inputs.items():
            rows, is_padding = _rows(offsets, segments)
            self._gathers.append(_gather(torch.from_numpy(values), rows, is_padding & (name == dense.zeroed)))
            if offsets is not None:
                bias = torch.from_numpy(np.where(is_padding, -np.inf, 0)).float() if is_padding.any() else None
        if dense.takes_bias:
            self._gathers.append(lambda: bias)

    def gather(self) -> list[Tensor | None]:
        return [gather() for gather in self._gathers]


def _gather(values: Tensor, rows: Array, is_zeroed: Array) -> Callable[[], Tensor]:
    shape, flat = (*rows.shape, *values.shape[1:]), rows.reshape(-1)
    if (np.diff(flat) == 1).all() and not is_zeroed.any():
        view = values[flat[0] : flat[-1] + 1].reshape(shape)
        return lambda: view
    index, zeroed = torch.from_numpy(flat), torch.from_numpy(np.flatnonzero(is_zeroed))
    if len(zeroed):
        return lambda: values.index_select(0, index).index_fill_(0, zeroed, 0).view(shape)
    return lambda: values.index_select(0, index).view(shape)


class _Packer:
    """Makes the packed result from those of the micro-batches."""

    def __init__(self, operands: Operands, batches: list[_MicroBatch]) -> None:
        offsets = operands.result_offsets
        count = len(operands.has_work) if offsets is None else int(offsets[-1])
        places = [_rows(offsets, batch.segments) for batch in batches]
        # Padding goes to a spare row at the end.
        self._rows = [torch.from_numpy(np.where(is_padding, count, rows).reshape(-1)) for rows, is_padding in places]
        self._shape = (count + 1, *operands.result_row)
        self._allocate = torch.empty if operands.has_work.all() else torch.zeros
        self._is_in_order = len(batches) == 1 and torch.equal(self._rows[0], torch.arange(count))

    def __call__(self, results: Iterator[Tensor]) -> Tensor:
        if self._is_in_order:
            return next(results)
        out = self._allocate(self._shape)
        for rows, result in zip(self._rows, results, strict=True):
            out.index_copy_(0, rows, result.reshape(-1, *self._shape[1:]))
        return out[:-1]


@dataclass(frozen=True)
class _PackedLater:
    """Results that are packed only when they are compared."""

    pack: _Packer
    results: list[Tensor]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.pack(iter(self.results)).numpy(), dtype)
