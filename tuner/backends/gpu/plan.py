"""A GPU's kernels in the tile IR. Two plans of one operator and target are equal only if their code is."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ragtune.runtime.executors.gpu.plan import Extent
from ragtune.runtime.target import Target
from tuner.backends.gpu.nodes import GpuKernel, SortedScatter
from tuner.backends.gpu.storage import DeviceStorage
from tuner.lowering import tiles
from tuner.lowering.algebra import extent_of
from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import Stage

MOST_SORTED = 1024
"""Segments that the prelude sorts. Past that, blocks so outnumber multiprocessors that their order matters little."""
Kernel = TypeVar("Kernel", bound=GpuKernel, covariant=True)


@dataclass(frozen=True)
class Plan(Generic[Kernel]):
    kernels: tuple[Kernel, ...]
    sorts: bool
    """Whether the first blocks take the longest segments."""
    storage: DeviceStorage = field(compare=False)
    target: Target = field(compare=False)

    @property
    def symbols(self) -> Symbols:
        return self.storage.symbols

    @property
    def stages(self) -> list[Stage]:
        return [stage for kernel in self.kernels for stage in kernel.group.stages]

    @property
    def scatters(self) -> list[SortedScatter]:
        return tiles.find(self.kernels, SortedScatter)

    @functools.cached_property
    def tables(self) -> list[tuple[str, ...] | Kernel]:
        """The running sums that the prelude makes: of areas, and of the pieces of a kernel with ragged chunks."""
        names = {name for kernel in self.kernels for name in kernel.group.targets | kernel.group.sources}
        spanned = {*map(self.storage.area, names), *(self.storage.area_of(s.entry_indices) for s in self.scatters)}
        areas = sorted(area for area in spanned if len(area) > 1)
        ragged = [kernel for kernel in self.kernels if any(map(self._is_ragged, kernel.chunks))]
        return [*areas, *(kernel for kernel in ragged if not kernel.group.over_tokens and not kernel.maps_blocks_alone)]

    @property
    def has_prelude(self) -> bool:
        return self.sorts or bool(self.tables)

    def extents(self, indices: Iterable[str]) -> tuple[Extent, ...]:
        """As a launch plan names them."""
        return tuple(extent_of(self.symbols.dims[index]) for index in indices)

    @property
    def entries(self) -> dict[str, tuple[Extent, ...]]:
        return {each.stage.target.name: self.extents(each.entry_indices) for each in self.scatters}

    def _is_ragged(self, index: str) -> bool:
        return self.symbols.dims[index].ragged

    def boundaries(self) -> set[int]:
        """The lengths at which a ragged loop starts another piece or another turn."""
        return {size for kernel in self.kernels for index, size in kernel.steps() if self._is_ragged(index)}

    def describe(self) -> str:
        prelude = f"prelude: map blocks to segments{', longest first' if self.sorts else ''}\n"
        return (prelude if self.has_prelude else "") + tiles.describe(self.kernels)
