"""How tensors lie in the device's memory, and which reads can be vector loads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.lowering.algebra import reads, subscript_reads
from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import TOTAL, Scattering
from tuner.ops.ir import Dim, Expr, Index, Read, Reduce, free_indices


def elements_a_word(dtype: str) -> int:
    """Only floats are moved as words."""
    return 2 if dtype in ("float16", "bfloat16") else 1


@dataclass(frozen=True)
class DeviceStorage:
    symbols: Symbols
    narrow: frozenset[str] = frozenset()
    """The intermediates that keep their own types."""

    def order(self, name: str) -> list[int]:
        """A tensor's axes, outermost first. An intermediate with one ragged axis is packed, as tokens are."""
        ragged = [self.symbols.dims[dim].ragged for dim in self.symbols.tensors[name].dims]
        axes = list(range(len(ragged)))
        if sum(ragged) == 1 and not self.symbols.is_argument(name):
            axes.insert(0, axes.pop(ragged.index(True)))
        return axes

    def dims(self, name: str) -> list[Dim]:
        return [self.symbols.dims[self.symbols.tensors[name].dims[at]] for at in self.order(name)]

    def area(self, name: str) -> tuple[str, ...]:
        """The offsets arguments whose lengths multiply in a segment's share of the tensor."""
        dims = self.dims(name)
        return () if any(dim.upto for dim in dims) else self.area_of(dim.name for dim in dims)

    def area_of(self, indices: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(filter(None, (self.symbols.dims[index].offsets for index in indices))))

    def dtype(self, name: str) -> str:
        """Any other intermediate's elements are whole words."""
        dtype = self.symbols.tensors[name].dtype
        if self.symbols.is_argument(name) or name in self.narrow or dtype == "int64":
            return dtype
        return "int32" if dtype == "bool" else "float32"

    def lanes_a_word(self, name: str) -> int:
        return elements_a_word(self.dtype(name))

    def unproven(self, read: Read) -> list[int]:
        """Nobody has checked what lives on the device: not its indices, nor that a table has a segment's pages."""
        if self.symbols.tensors[read.tensor].pages:
            return list(range(len(read.subscripts)))
        return sorted({*self.symbols.unproven(read), *(at for at, each in enumerate(read.subscripts) if reads(each))})

    def bounds(self, read: Read) -> Expr | None:
        return self.symbols.bounds(read, self.unproven)

    def scatter_lanes(self, stage: Scattering) -> tuple[str, ...]:
        """The indices that are subscripts as they stand, and so need no sorting."""
        subscripts, unproven, lanes = stage.scatter.subscripts, self.unproven(stage.element), []
        for at, subscript in enumerate(subscripts):
            if isinstance(subscript, Index) and subscript.name in stage.indices and at not in unproven:
                uses = sum(subscript.name in free_indices(each) for each in subscripts)
                if uses == 1 and not self.symbols.dims[subscript.name].ragged:
                    lanes.append(subscript.name)
        return tuple(lanes)

    def runs_along(self, index: str, *terms: Expr) -> int:
        """How many of the terms' reads find the index's next value close by. A gather's indices count for none."""
        indices = {read for term in terms for read in subscript_reads(term)}
        found = [read for read in reads(*terms) if read != TOTAL and read.subscripts and read not in indices]
        return sum(index in free_indices(read.subscripts[self.order(read.tensor)[-1]]) for read in found)

    def follows_memory(self, reduction: Reduce, inner: str) -> bool:
        """More than the results' innermost index does."""
        return self.runs_along(reduction.index, reduction.term) > self.runs_along(inner, reduction.term)

    def width(self, index: str, *multiples: int) -> int:
        """The most lanes, a power of two, that divide the index's size and each of these."""
        common = math.gcd(self.symbols.dims[index].size or 1, *multiples)
        return common & -common

    def is_vector(self, read: Read, index: str, width: int) -> bool:
        """Whether `width` lanes from a multiple of `width` are whole words in one aligned block.

        A gathered row's are, since all of them are inside the tensor or none is.
        """
        if read == TOTAL or not read.subscripts or self.symbols.tensors[read.tensor].is_integer:
            return False
        if self.order(read.tensor)[-1] in self.unproven(read):
            return False
        *outer, last = (read.subscripts[at] for at in self.order(read.tensor))
        sizes = (self.symbols.dims[index].size or 1, self.dims(read.tensor)[-1].size or 1)
        aligned = width % self.lanes_a_word(read.tensor) == 0 and all(size % width == 0 for size in sizes)
        return aligned and last == Index(index) and not any(index in free_indices(each) for each in outer)

    def vector_reads(self, index: str, width: int, *terms: Expr) -> list[Read]:
        return [read for read in dict.fromkeys(reads(*terms)) if self.is_vector(read, index, width)]
