"""The usual call in few steps: one row of offsets, and dense inputs that have a row for each token.

Python's share of a small kernel's time is mostly the general checks. Whatever is unusual is left to those.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ragtune.runtime.arguments import Parameter, Shape
from ragtune.runtime.arrays import Array, is_dense, like, read_offsets, view_of
from ragtune.runtime.cpu import ARGUMENTS, SEGMENTS, CpuRunner
from ragtune.runtime.manifest import Argument, Signature
from ragtune.runtime.memory import ResultMemory, address_of


class Shortcut:
    __slots__ = ("_frame", "_inputs", "_memory", "_name", "_per_segment", "_result", "_run", "_segments")

    def __init__(self, signature: Signature, frame: Sequence[int], runner: CpuRunner, memory: ResultMemory) -> None:
        """`frame` has the address of each bound input, and -1 for the others."""
        (self._name,), (result,), self._segments = signature.offsets, signature.outputs, signature.segments
        self._frame, self._run, self._memory = array("q", frame), runner.run, memory
        self._inputs = [
            (slot, argument.name, Parameter(argument, signature).dtype, _row_shape(argument))
            for slot, argument in enumerate(signature.inputs, ARGUMENTS + 1)
            if frame[slot] < 0
        ]
        self._per_segment = result.layout == "per_segment"
        self._result = Parameter(result, signature).dtype, _row_shape(result)

    @staticmethod
    def suits(signature: Signature, bound: Mapping[str, object]) -> bool:
        """Whether the rows and the segments settle every shape, and `bind` has checked those of the bound inputs."""
        settled = ("shared", "per_segment") if signature.segments else ("shared",)
        layouts: list[tuple[Argument, tuple[str, ...]]] = [(signature.outputs[0], ("packed", "per_segment"))]
        layouts += [(argument, settled if argument.name in bound else ("packed",)) for argument in signature.inputs]
        plain = len(signature.offsets) == 1 and not signature.sizes and not signature.one_matrix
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
        result = self._memory.take((segments if self._per_segment else rows, *shape), dtype)
        frame[SEGMENTS], frame[ARGUMENTS], frame[-1] = segments, address_of(result), offsets.buffer_info()[0]
        self._run(frame)
        return like(foreign[0][0], result) if foreign else result


def _row_shape(argument: Argument) -> Shape:
    return tuple(dim for dim in argument.dims if isinstance(dim, int))
