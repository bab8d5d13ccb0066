"""What a block knows of its segment: the lengths, and where each tensor's part of it lies."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from tuner.backends.codegen import storage
from tuner.backends.codegen.dialect import Dialect, Statements, V
from tuner.backends.codegen.storage import TensorView
from tuner.backends.gpu.nodes import GpuKernel
from tuner.backends.gpu.plan import Plan


class DeviceSegment(storage.Segment[V]):
    def __init__(self, code: Statements[V], dialect: Dialect[V], plan: Plan[GpuKernel], number: V | None) -> None:
        """With no number, all the batch's tokens are one segment."""
        super().__init__(code, dialect, plan.symbols, 0 if number is None else number)
        self.plan, self.storage = plan, plan.storage
        self.lengths: dict[str, V] = {}
        self.views: dict[str, TensorView[V]] = {}
        for name in plan.symbols.program.offsets:
            if number is None:
                self.starts[name], self.lengths[name] = 0, self.scalar("total", name)
                continue
            self.starts[name] = start = self.offset(name, number)
            self.lengths[name] = code.let(dialect.greatest(self.offset(name, number + 1), start) - start)

    @abstractmethod
    def scalar(self, role: str, name: str = "") -> V:
        """An argument of the launch."""

    @abstractmethod
    def entry(self, role: str, name: str, kind: str, at: V) -> V:
        """An element of an argument in memory."""

    def offset(self, name: str, number: V) -> V:
        """Nobody has checked offsets that live on the device. Of an int64, the low word is read."""
        given = self.entry("offsets", name, "int32", number * self.scalar("step", name))
        return self.code.let(self.dialect.least(self.dialect.greatest(given, 0), self.scalar("total", name)))

    def table(self, row: int, at: V | int) -> V:
        """The prelude's tables are rows of B + 1 integers. Row 0 is the segments' order, and `plan.tables` follow."""
        return self.entry("tables", "", "int64", (self.scalar("segments") + 1) * row + at)

    def length(self, name: str) -> V:
        return self.lengths[name] if name in self.lengths else self.scalar("size", name)

    def stored_order(self, name: str) -> list[int]:
        return self.storage.order(name)

    def pieces(self, sizes: Iterable[tuple[str, int]]) -> list[V | int]:
        """Along each of these indices."""
        return [(self.extent(index) + size - 1) // size for index, size in sizes]

    def product(self, factors: Sequence[V | int]) -> V:
        """In 64 bits."""
        result = self.dialect.position(math.prod(factor for factor in factors if isinstance(factor, int)), "int64")
        for factor in factors:
            if not isinstance(factor, int):
                result = result * factor.cast("int64")
        return result

    def locate(self, names: Iterable[str]) -> None:
        """Work out here where these tensors lie, outside all the loops that use them."""
        for name in names:
            dims = self.stored_dims(name)
            strides, size = self.strides(name, [self.extent(dim.name) for dim in dims])
            flat = any(dim.ragged for dim in dims[1:])
            start = self._flat_start(name) if flat else self.start(name, strides, size)
            base = self.code.let(self.dialect.position(start, "int64"))
            self.views[name] = TensorView(base, strides, self.is_triangle(name))

    def _flat_start(self, name: str) -> V | int:
        if not self.storage.area(name):  # a triangle, which has the batch to itself
            return 0
        return self.before([dim.name for dim in self.stored_dims(name)])

    def before(self, indices: Sequence[str]) -> V:
        """How many values these indices take together, in all the segments before this one."""
        area = self.storage.area_of(indices)
        before = self.starts[area[0]] if area else self.index
        if len(area) > 1:
            before = self.table(1 + self.plan.tables.index(area), self.index)
        return self.product([before, *(self.extent(each) for each in indices if not self.symbols.dims[each].ragged)])
