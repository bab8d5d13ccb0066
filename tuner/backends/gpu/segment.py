"""What a block knows of its segment: the lengths, and where each tensor's part of it lies."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tuner.backends.codegen import storage
from tuner.backends.codegen.storage import TensorView, stored_kind
from tuner.backends.codegen.tir import Int, Value, divide_up, position
from tuner.backends.gpu.builder import DIALECT, Array, Code, greatest, least
from tuner.backends.gpu.nodes import Kernel
from tuner.backends.gpu.plan import Plan


def table_entry(code: Code, row: int, at: Int) -> tuple[Array, Value]:
    """The prelude's tables are rows of B + 1 integers. Row 0 is the segments' order, and `plan.tables` follow."""
    return code.memory("tables", "", "int64"), (code.scalar("segments") + 1) * row + at


def product(factors: Sequence[Int]) -> Value:
    """In 64 bits."""
    result = position(math.prod(factor for factor in factors if isinstance(factor, int)), "int64")
    for factor in factors:
        if isinstance(factor, Value):
            result = result * factor.cast("int64")
    return result


class Segment(storage.Segment):
    code: Code

    def __init__(self, code: Code, plan: Plan, number: Value | None) -> None:
        """With no number, all the batch's tokens are one segment."""
        super().__init__(code, DIALECT, plan.symbols, 0 if number is None else number)
        self.plan, self.storage = plan, plan.storage
        self.lengths: dict[str, Value] = {}
        self._views: dict[str, TensorView[Value]] = {}
        for name in plan.symbols.program.offsets:
            total = code.scalar("total", name)
            if number is None:
                self.starts[name], self.lengths[name] = 0, total
                continue
            # Nobody has checked offsets that live on the device. Of an int64, the low word is read.
            offsets, step = code.memory("offsets", name, "int32"), code.scalar("step", name)
            self.starts[name] = start = code.let(least(greatest(offsets[number * step], 0), total), "start")
            stop = least(greatest(offsets[(number + 1) * step], start), total)
            self.lengths[name] = code.let(stop - start, "length")

    def length(self, name: str) -> Value:
        return self.lengths[name] if name in self.lengths else self.code.scalar("size", name)

    def stored_order(self, name: str) -> list[int]:
        return self.storage.order(name)

    def pieces(self, kernel: Kernel) -> list[Int]:
        """Along each of the kernel's chunked indices."""
        return [divide_up(self.extent(index), size) for index, size in kernel.sizes]

    def locate(self, names: Iterable[str]) -> None:
        """Work out here where these tensors lie, outside all the loops that use them."""
        for name in names:
            dims = self.stored_dims(name)
            strides, size = self.strides(name, [self.extent(dim.name) for dim in dims])
            flat = any(dim.ragged for dim in dims[1:])
            start = self._flat_start(name) if flat else self.start(name, strides, size)
            base = self.code.let(position(start, "int64"), "base")
            self._views[name] = TensorView(base, strides, self.is_triangle(name))

    def _flat_start(self, name: str) -> Int:
        if not self.storage.area(name):  # a triangle, which has the batch to itself
            return 0
        return self.before([dim.name for dim in self.stored_dims(name)])

    def before(self, indices: Sequence[str]) -> Value:
        """How many values these indices take together, in all the segments before this one."""
        area = self.storage.area_of(indices)
        before = self.starts[area[0]] if area else self.index
        if len(area) > 1:
            tables, at = table_entry(self.code, 1 + self.plan.tables.index(area), self.index)
            before = tables[at]
        return product([before, *(self.extent(index) for index in indices if not self.symbols.dims[index].ragged)])

    def element(self, name: str, subscripts: Sequence[Value]) -> tuple[Array, Value]:
        """The memory and the place in it, unchecked. Indices may be int32 or int64, so it is their low word's."""
        code, at, dtype = self.code, self._views[name].at(subscripts), self.storage.dtype(name)
        if self.symbols.tensors[name].index_into:
            return code.memory("tensor", name, "int32"), at * code.scalar("step", name).cast("int64")
        role = "tensor" if self.symbols.is_argument(name) else "scratch"
        # OpenCL has no type for float16 without an extension.
        return code.memory(role, name, "uint16" if dtype == "float16" else stored_kind(dtype)), at
