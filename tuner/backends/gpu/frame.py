"""What a block knows of its segment: the lengths, and where each tensor's part of it starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.cpu.tir import Int, Value
from tuner.backends.gpu.plan import Kernel, Plan
from tuner.backends.gpu.tir import Array, Code, divide_up, greatest, least, position
from tuner.lowering.algebra import extent_of
from tuner.ops.ir import Dim


def table_entry(code: Code, row: int, at: Int) -> tuple[Array, Value]:
    """The prelude's tables are rows of B + 1 integers. Row 0 is the segments' order, and `plan.tables` follow."""
    return code.memory("tables", "", "int64"), (code.scalar("segments") + 1) * row + at


class Segment:
    def __init__(self, code: Code, plan: Plan, number: Value | None) -> None:
        """With no number, all the batch's tokens are one segment."""
        self.code, self.plan = code, plan
        self.number = position(0) if number is None else number
        self.starts: dict[str, Value] = {}
        self.lengths: dict[str, Value] = {}
        for name in plan.program.offsets:
            total = code.scalar("total", name)
            if number is None:
                self.starts[name], self.lengths[name] = position(0), total
                continue
            # Nobody has checked offsets that live on the device. Of an int64, the low word is read.
            offsets, step = code.memory("offsets", name, "int32"), code.scalar("step", name)
            self.starts[name] = start = code.let(least(greatest(offsets[number * step], 0), total), "start")
            stop = least(greatest(offsets[(number + 1) * step], start), total)
            self.lengths[name] = code.let(stop - start, "length")

    def extent(self, dim: Dim) -> Int:
        return dim.size or (self.lengths[dim.offsets] if dim.offsets else self.code.scalar("size", str(extent_of(dim))))

    def pieces(self, kernel: Kernel) -> list[Int]:
        """Along each of the kernel's chunked indices."""
        return [divide_up(self.extent(self.plan.dims[index]), size) for index, size in kernel.chunks.items()]


def product(factors: Sequence[Int]) -> Value:
    """In 64 bits."""
    result = position(math.prod(factor for factor in factors if isinstance(factor, int)), "int64")
    for factor in factors:
        result = result * factor.cast("int64") if isinstance(factor, Value) else result
    return result


@dataclass(frozen=True)
class Frame:
    """One block's piece of one segment."""

    code: Code
    plan: Plan
    kernel: Kernel
    segment: Segment
    firsts: dict[str, Value]
    """Where the piece starts, along each chunked index."""
    bases: dict[str, Value]

    def extent(self, index: str) -> Int:
        return self.segment.extent(self.plan.dims[index])

    def element(self, name: str, subscripts: Sequence[Value]) -> tuple[Array, Value]:
        """The memory and the place in it, unchecked."""
        storage, code = self.plan.storage, self.code
        dims, places = storage.dims(name), [subscripts[at].cast("int64") for at in storage.order(name)]
        if any(dim.upto for dim in dims):
            at = places[0] * (places[0] + 1) // 2 + places[1]
        else:
            at = self.bases[name]
            for axis, place in enumerate(places):
                at = at + place * product([self.segment.extent(dim) for dim in dims[axis + 1 :]])
        if self.plan.symbols.tensors[name].index_into:
            return code.memory("tensor", name, "int32"), at * code.scalar("step", name).cast("int64")
        role = "tensor" if self.plan.symbols.is_argument(name) else "scratch"
        return code.memory(role, name, "float32" if storage.lanes_a_word(name) == 1 else "uint16"), at


def base_of(segment: Segment, name: str) -> Value:
    """The elements of a tensor that come before this segment's."""
    plan, area = segment.plan, segment.plan.storage.area(name)
    before: Int = segment.number
    if len(area) > 1:
        tables, at = table_entry(segment.code, 1 + plan.tables.index(area), segment.number)
        before = tables[at]
    elif area:
        before = segment.starts[area[0]]
    elif plan.symbols.is_argument(name) and plan.program.layout(plan.program.tensor(name)) != "per_segment":
        return position(0, "int64")
    fixed = [segment.extent(dim) for dim in plan.storage.dims(name) if not dim.ragged]
    return segment.code.let(product([before, *fixed]), "base")
