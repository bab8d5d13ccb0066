"""The usual call in few steps: one result, one row of offsets, and dense inputs that have a row for each token.

Python's share of a small kernel's time is mostly the general checks. Whatever is unusual is left to those.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ragtune.runtime.arguments import Shape
from ragtune.runtime.arrays import Array, dtype_named, is_dense, like, read_offsets, view_of
from ragtune.runtime.executors.cpu.convention import ARGUMENTS, SEGMENTS, CpuRunner, argument_slots
from ragtune.runtime.manifest import Argument, Signature
from ragtune.runtime.memory import ResultMemory, address_of


class Shortcut:
    __slots__ = (
        "_frame",
        "_inputs",
        "_memory",
        "_name",
        "_offsets_slot",
        "_per_segment",
        "_result",
        "_run",
        "_segments",
    )

    def __init__(
        self, signature: Signature, unbound: Collection[str], frame: array[int], runner: CpuRunner, memory: ResultMemory
    ) -> None:
        """`frame` has the address of each bound input."""
        (self._name,), (result,), self._segments = signature.offsets, signature.outputs, signature.segments
        self._frame, self._run, self._memory = frame, runner.run, memory
        slots, _ = argument_slots(signature)
        self._offsets_slot = slots[self._name]
        self._inputs = [
            (slots[argument.name], argument.name, dtype_named(argument.dtype), _row_shape(argument))
            for argument in signature.inputs
            if argument.name in unbound
        ]
        self._per_segment = result.layout == "per_segment"
        self._result = dtype_named(result.dtype), _row_shape(result)

    @staticmethod
    def suits(signature: Signature, unbound: Collection[str]) -> bool:
        """Whether the rows and the segments settle every shape, and `bind` has checked those of the bound inputs."""
        settled = ("shared", "per_segment") if signature.segments else ("shared",)
        layouts: list[tuple[Argument, tuple[str, ...]]] = [(signature.outputs[0], ("packed", "per_segment"))]
        layouts += [(argument, ("packed",) if argument.name in unbound else settled) for argument in signature.inputs]
        plain = (
            len(signature.offsets) == len(signature.outputs) == 1 and not signature.sizes and not signature.one_matrix
        )
        return plain and all(
            argument.layout in allowed
            and not argument.index_into
            and len(_row_shape(argument)) == len(argument.dims) - (argument.layout == "packed")
            for argument, allowed in layouts
        )

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """The result, or None if nothing was run. The caller has checked the arguments' names."""
        offsets, frame = read_offsets(self._name, arguments[self._name]), self._frame[:]
        rows, segments = offsets[-1], len(offsets) - 1
        if not rows or (self._segments and segments != self._segments):
            return None
        foreign: list[tuple[Any, Array]] = []  # a view may be all that holds its memory
        for slot, name, dtype, shape in self._inputs:
            values = arguments[name]
            if not isinstance(values, np.ndarray):
                foreign.append((values, values := view_of(name, values)))
            if values.shape != (rows, *shape) or values.dtype != dtype or not is_dense(values):
                return None
            frame[slot] = address_of(values)
        dtype, shape = self._result
        result, address = self._memory.take((segments if self._per_segment else rows, *shape), dtype)
        frame[SEGMENTS], frame[ARGUMENTS] = segments, address
        frame[self._offsets_slot] = offsets.buffer_info()[0]
        self._run(frame)
        return like(foreign[0][0], result) if foreign else result


def _row_shape(argument: Argument) -> Shape:
    return tuple(dim for dim in argument.dims if isinstance(dim, int))
