"""Where a segment's part of each tensor lies: its type in memory, its strides, and its start."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from tuner.backends.codegen.dialect import Dialect, Statements, V
from tuner.lowering.algebra import extent_of
from tuner.lowering.definitions import Symbols
from tuner.ops.ir import Dim

_STORED_AS = {"bfloat16": "uint16", "bool": "uint8"}


class _Movable(Protocol):
    def __add__(self, elements: Any, /) -> Self: ...


Address = TypeVar("Address", bound=_Movable)
"""A pointer, or a position in an array."""


def stored_kind(dtype: str) -> str:
    return _STORED_AS.get(dtype, dtype)


def triangular(rows: V | int) -> V | int:
    """The elements in the first rows of a packed lower triangle."""
    return rows * (rows + 1) // 2


def _wide(x: V | int) -> V | int:
    """Addresses have 64 bits, though a target's positions may have fewer."""
    return x if isinstance(x, int) else x.cast("int64")


@dataclass(frozen=True)
class TensorView(Generic[Address]):
    """One segment's part of a tensor."""

    base: Address
    strides: Sequence[Any]
    """In the tensor's own order of dimensions."""
    triangle: bool = False

    def at(self, subscripts: Sequence[Any]) -> Address:
        """Unchecked."""
        places = [_wide(subscript) for subscript in subscripts]
        if self.triangle:
            return self.base + (triangular(places[0]) + places[1])
        address = self.base
        for place, stride in zip(places, self.strides, strict=True):
            address = address + place * stride
        return address


class Segment(ABC, Generic[V]):
    """One segment of the batch, as the code being written sees it. A target says where the numbers come from."""

    def __init__(self, code: Statements[V], dialect: Dialect[V], symbols: Symbols, index: V | int) -> None:
        self.code, self.dialect, self.symbols, self.index = code, dialect, symbols, index
        self.starts: dict[str, V | int] = {}
        """Its first row, by offsets argument."""

    @abstractmethod
    def length(self, name: str) -> V | int:
        """By the name of an offsets argument, or of a size that is known at the call."""

    @abstractmethod
    def stored_order(self, name: str) -> list[int]:
        """A tensor's axes, outermost first."""

    def extent(self, dim: str) -> V | int:
        """Within a block, it is the longest block's."""
        of = self.symbols.dims[dim]
        if of.block and of.offsets:
            length = self.dialect.position(self.length(of.offsets), self.dialect.position_kind)
            return self.dialect.least(length, of.block) if of.within else (length + of.block - 1) // of.block
        key = extent_of(of)
        return key if isinstance(key, int) else self.length(key)

    def stored_dims(self, name: str) -> list[Dim]:
        return [self.symbols.dims[self.symbols.tensors[name].dims[axis]] for axis in self.stored_order(name)]

    def is_triangle(self, name: str) -> bool:
        return self.symbols.is_argument(name) and any(dim.upto for dim in self.stored_dims(name))

    def strides(self, name: str, shape: Sequence[V | int]) -> tuple[list[V | int], V | int]:
        """Row-major strides for a shape in the stored order, put in the tensor's own order; and the whole size."""
        strides: list[V | int] = [1] * len(shape)
        size: V | int = 1
        for axis, extent in zip(reversed(self.stored_order(name)), reversed(shape), strict=True):
            strides[axis], size = size, self._hoisted(size * _wide(extent))
        return strides, size

    def _hoisted(self, stride: V | int) -> V | int:
        """A target may compute a stride here, once, where that is worth a register."""
        return stride

    def start(self, name: str, strides: Sequence[V | int], size: V | int) -> V | int:
        """The elements before this segment's, in a tensor with no ragged dimension after its first."""
        dims = self.stored_dims(name)
        if dims and dims[0].offsets:
            return _wide(self.starts[dims[0].offsets]) * strides[self.stored_order(name)[0]]
        return 0 if self.symbols.is_shared(name) else _wide(self.index) * size
