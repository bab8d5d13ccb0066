"""The usual call in few steps: one result, and dense arrays whose shapes follow from the batch's totals.

Python's share of a small kernel's time is mostly the general checks. Whatever is unusual is left to those, and so is
every refusal but those of reading an argument, which come here in the same order.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from ragtune.runtime.arguments import Parameter, Shape, size_axis
from ragtune.runtime.arrays import (
    OF_NO_LIBRARY,
    Array,
    check_offsets,
    copy_offsets,
    dtype_named,
    index_bound,
    is_dense,
    like,
    view_offsets,
)
from ragtune.runtime.executors.cpu.convention import ARGUMENTS, SEGMENTS, CpuRunner, argument_slots
from ragtune.runtime.manifest import Argument, Signature
from ragtune.runtime.memory import LONG_ROW, ReusedMemory, address_of

Extents = dict[int | str | None, int]
"""A call's extent for each dimension of the signature. A number stands for itself, and None for the segments."""


class Shortcut:
    def __init__(
        self,
        signature: Signature,
        bound_shapes: Mapping[str, Shape],
        constants: Mapping[str, Array],
        frame: array[int],
        runner: CpuRunner,
        memory: ReusedMemory,
    ) -> None:
        """`frame` has the address of each of the `constants`, which are the bound inputs that are kept."""
        self._frame, self._run, self._memory = frame[:], runner.run, memory
        slots, size_slots = argument_slots(signature)
        (result,) = signature.outputs
        self._result = _shape_getter(result), dtype_named(result.dtype)
        self._offsets = [(name, slots[name], ReusedMemory()) for name in signature.offsets]

        dims = [dim for each in (*signature.inputs, result) for dim in (*each.dims, each.index_into)]
        self._extents: Extents = {dim: dim for dim in dims if isinstance(dim, int)}
        if signature.segments is not None:
            self._extents[None] = signature.segments
        sizes: dict[str, list[tuple[str, int, int]]] = {each.name: [] for each in signature.inputs}
        for size, slot in size_slots.items():
            name, axis = size_axis(size, signature)
            if name in bound_shapes:
                self._extents[size] = self._frame[slot] = bound_shapes[name][axis]
            else:
                sizes[name].append((size, axis, slot))

        self._inputs = []
        self._bound_shapes: list[tuple[Shape, Callable[[Extents], Shape]]] = []
        self._bound_indices: list[tuple[int, int | str]] = []
        for argument in signature.inputs:
            name, parameter = argument.name, Parameter(argument, signature)
            if name not in bound_shapes:
                checks = slots[name], _shape_getter(argument), argument.index_into
                self._inputs.append((name, parameter, ReusedMemory(), sizes[name], checks))
            elif not parameter.is_static:
                self._bound_shapes.append((bound_shapes[name], _shape_getter(argument)))
            if argument.index_into and name in constants:
                self._bound_indices.append((index_bound(constants[name]), argument.index_into))

    @staticmethod
    def suits(signature: Signature, bound: Collection[str]) -> bool:
        """Whether every shape, and every index's limit, can be checked without the segments' own lengths."""
        return (
            len(signature.outputs) == 1
            and not (signature.one_matrix or signature.named_sizes or signature.outputs[0].updated)
            and not any(each.pages or (each.bits and each.name not in bound) for each in signature.inputs)
            and all(
                each.layout in ("packed", "per_segment", "shared") and each.index_into not in signature.offsets
                for each in (*signature.inputs, *signature.outputs)
            )
        )

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """The result, or None if nothing was run. The caller has checked the arguments' names."""
        frame, extents = self._frame[:], self._extents.copy()
        example = None
        given = []  # a view or a converted copy may be all that holds its memory
        for name, parameter, memory, sizes, checks in self._inputs:
            values = arguments[name]
            if type(values) is not np.ndarray or values.dtype is not parameter.dtype:
                if example is None and not isinstance(values, OF_NO_LIBRARY):
                    example = values
                values = parameter.view(values, memory)
            for size, axis, slot in sizes:
                if axis >= values.ndim:
                    return None
                extents[size] = frame[slot] = values.shape[axis]
            given.append((values, checks))

        copies = []  # the caller's other threads cannot change these under the kernel
        offsets: array[int] | Array
        for name, slot, memory in self._offsets:
            values = view_offsets(name, arguments[name])
            if len(values) < LONG_ROW:
                offsets = copy_offsets(name, values)
                frame[slot], extents[name] = offsets.buffer_info()[0], offsets[-1]
            else:
                offsets, frame[slot] = memory.int64_copy(values)
                check_offsets(name, offsets)
                extents[name] = offsets.item(-1)
            copies.append(offsets)
            frame[SEGMENTS] = segments = len(offsets) - 1
            if extents.setdefault(None, segments) != segments:
                return None

        for values, (slot, shape_of, index_into) in given:
            if values.shape != shape_of(extents) or not (values.flags.carray or is_dense(values)):
                return None
            if index_into and index_bound(values) > extents[index_into]:
                return None
            frame[slot] = address_of(values)
        for shape, shape_of in self._bound_shapes:
            if shape != shape_of(extents):
                return None
        for bound, index_into in self._bound_indices:
            if bound > extents[index_into]:
                return None

        shape_of, dtype = self._result
        result, frame[ARGUMENTS] = self._memory.take(shape_of(extents), dtype)
        if result.size:
            self._run(frame)
        return result if example is None else like(example, result)


def _shape_getter(argument: Argument) -> Callable[[Extents], Shape]:
    dims = (None, *argument.dims) if argument.layout == "per_segment" else argument.dims
    if len(dims) > 1:
        return itemgetter(*dims)
    if dims:
        (dim,) = dims
        return lambda extents: (extents[dim],)
    return lambda extents: ()
