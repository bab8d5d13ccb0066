"""The ways to give a ragged batch to a library of dense tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.runtime.arrays import Array
from tuner.ops.samples import aligned_empty


@dataclass(frozen=True)
class RaggedBatch:
    arrays: Mapping[str, Array]
    """The inputs that change from call to call, with any offsets but the first."""
    offsets: NDArray[np.int64]
    offsets_name: str = "offsets"

    @property
    def arguments(self) -> dict[str, Array]:
        return {**self.arrays, self.offsets_name: self.offsets}

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)


@dataclass(frozen=True)
class Piece:
    """One call of a peer."""

    arrays: Mapping[str, Array]
    """`[sequences, longest, ...]`, or `[1, T, ...]` in the layouts that keep the batch packed.

    In the layout `ragged` they are the call's own arguments, and the peer takes them apart as it likes.
    """
    segments: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @property
    def offsets(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @property
    def is_padded(self) -> bool:
        return bool(self.lengths.min() < self.lengths.max())


@dataclass(frozen=True)
class BatchLayout:
    name: str
    """`ragged`, `packed`, `jagged`, `padded`, `loop`, `sorted`, or `blocks` of rows that ignore sequences."""
    size: int = 0
    """Sequences in a sorted micro-batch, or rows in a block."""

    @property
    def setting(self) -> str:
        return {"sorted": f", micro-batches of {self.size}", "blocks": f", {self.size} rows"}.get(self.name, "")

    def recut(self, batch: RaggedBatch) -> RaggedBatch:
        if self.name != "blocks":
            return batch
        return RaggedBatch(batch.arrays, np.append(np.arange(0, batch.offsets[-1], self.size), batch.offsets[-1]))

    @property
    def is_packed(self) -> bool:
        return self.name in ("ragged", "packed", "jagged")

    def groups(self, lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """The segments of each call. Empty ones get no call of their own."""
        if self.is_packed or self.name == "padded":
            return [np.arange(len(lengths))]
        order = np.flatnonzero(lengths)
        if self.name in ("loop", "blocks"):
            return list(order[:, None])
        # Longest first: the short last group is then the cheap one.
        order = order[np.argsort(-lengths[order], kind="stable")]
        return [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def split(self, batch: RaggedBatch) -> list[Piece]:
        lengths = batch.lengths
        if self.name == "ragged":
            return [Piece(batch.arguments, np.arange(len(lengths)), lengths)]
        return [
            Piece(
                {name: self._gather(array, batch, group) for name, array in batch.arrays.items()}, group, lengths[group]
            )
            for group in self.groups(lengths)
        ]

    def join(self, batch: RaggedBatch, outputs: Sequence[Any]) -> list[Array]:
        """Each whole result, flat, from the results of each piece."""
        if self.is_packed:
            return [_joined(result) for result in _each_result(outputs[0])]
        lengths = batch.lengths
        rows = {}
        for group, output in zip(self.groups(lengths), outputs, strict=True):
            dense = as_float32(output).reshape(len(group), lengths[group].max(), -1)
            rows.update({segment: dense[at, : lengths[segment]] for at, segment in enumerate(group)})
        return [np.concatenate([rows[segment] for segment in sorted(rows)]).reshape(-1)]

    def _gather(self, array: Array, batch: RaggedBatch, group: NDArray[np.int64]) -> Array:
        if self.is_packed:
            return array[None]
        parts = [array[batch.offsets[segment] : batch.offsets[segment + 1]] for segment in group]
        if len(parts) == 1:
            return parts[0][None]
        dense = aligned_empty((len(parts), max(map(len, parts)), *array.shape[1:]), array.dtype)
        for row, part in zip(dense, parts, strict=True):
            row[: len(part)], row[len(part) :] = part, 0
        return dense


def as_float32(values: Any) -> Array:
    """Of a NumPy array or a PyTorch tensor."""
    return np.asarray(values.float() if hasattr(values, "float") else values, np.float32)


def for_peers(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Peers are given float32, whatever a float's dtype. Those that want less convert it, untimed."""
    return {name: each if each.dtype.kind in "biu" else as_float32(each) for name, each in arrays.items()}


def _each_result(output: Any) -> Sequence[Any]:
    if isinstance(output, list) and isinstance(output[0], tuple):
        return [list(parts) for parts in zip(*output, strict=True)]
    return output if isinstance(output, tuple) else [output]


def _joined(result: Any) -> Array:
    return np.concatenate(
        [_comparable(part).reshape(-1) for part in (result if isinstance(result, list) else [result])]
    )


def _comparable(values: Any) -> Array:
    """In float32, or in int64 if it holds integers."""
    if hasattr(values, "is_floating_point") and values.is_floating_point():
        return as_float32(values)
    array = np.asarray(values)
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float32, copy=False)


def variants(name: str, batch_size: int) -> list[BatchLayout]:
    """The settings of a layout that are worth trying, in order."""
    if name == "sorted":
        return [BatchLayout(name, 2**power) for power in range(1, 10) if 2**power < batch_size]
    if name == "blocks":
        return [BatchLayout(name, rows) for rows in (256, 512, 1024)]
    return [BatchLayout(name)]
