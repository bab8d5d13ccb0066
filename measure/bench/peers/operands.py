"""A call's arrays, taken apart by segment, and the engines that loop over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from measure.bench.peers.engine import Call, Engine
from ragtune.runtime.arrays import Array


@dataclass(frozen=True)
class Operands:
    """Of an operator that is dense within a segment, and gives zeros where any of its lengths is 0."""

    inputs: Mapping[str, tuple[Array, Array | None]]
    """Each packed with its offsets, or else with a slice for each segment and None."""
    result_offsets: Array | None
    result_row: tuple[int, ...]
    """The shape of one of the result's rows, or of its slice for a segment."""

    @functools.cached_property
    def lengths(self) -> list[Array]:
        """Of each ragged input."""
        return [np.diff(offsets) for _, offsets in self.inputs.values() if offsets is not None]

    @functools.cached_property
    def has_work(self) -> Array:
        has_work: Array = np.min(self.lengths, axis=0) > 0
        return has_work

    def of(self, segment: int) -> dict[str, Array]:
        return {
            name: values[segment] if offsets is None else values[offsets[segment] : offsets[segment + 1]]
            for name, (values, offsets) in self.inputs.items()
        }

    def result_shape(self, segment: int) -> tuple[int, ...]:
        if self.result_offsets is None:
            return self.result_row
        return (int(self.result_offsets[segment + 1] - self.result_offsets[segment]), *self.result_row)


OperandsOf = Callable[[Piece], Operands]


def loop(
    name: str,
    operands_of: OperandsOf,
    bind: Callable[[dict[str, Array], tuple[int, ...]], Call],
    scratch_bytes: Callable[[int, int], int] = lambda sequences, longest: 0,
    empty: Callable[[tuple[int, ...]], Any] = lambda shape: np.zeros(shape, np.float32),
) -> Engine:
    """A call for each segment. `bind` makes it from views of the inputs and the result's shape, untimed.

    `empty` gives the result of a segment that has no work.
    """

    def prepare(piece: Piece) -> Call:
        operands = operands_of(piece)
        calls = [
            bind(operands.of(segment), operands.result_shape(segment))
            if has_work
            else functools.partial(empty, operands.result_shape(segment))
            for segment, has_work in enumerate(operands.has_work)
        ]
        return lambda: [call() for call in calls]

    return Engine(f"a loop of {name}", ("ragged",), prepare, scratch_bytes)


def numpy_loop(name: str, operands_of: OperandsOf, compute: Callable[..., Any]) -> Engine:
    return loop(name, operands_of, lambda arrays, shape: functools.partial(compute, *arrays.values()))
