"""A GPU's kernels in the tile IR. Two plans of one operator and target are equal only if their code is."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from ragtune.runtime.target import Target
from tuner.backends.gpu.nodes import Kernel, SortedScatter, Team
from tuner.backends.gpu.storage import DeviceStorage
from tuner.lowering import tiles
from tuner.lowering.definitions import Symbols
from tuner.lowering.stages import Stage

MOST_SORTED = 1024
"""Segments that the prelude sorts. Past that, blocks so outnumber multiprocessors that their order matters little."""


@dataclass(frozen=True)
class Plan:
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
        return [*areas, *(kernel for kernel in ragged if not kernel.group.over_tokens)]

    @property
    def has_prelude(self) -> bool:
        return self.sorts or bool(self.tables)

    def _is_ragged(self, index: str) -> bool:
        return self.symbols.dims[index].ragged

    def boundaries(self) -> set[int]:
        """The lengths at which a ragged loop starts another piece or another turn."""
        steps = [each for kernel in self.kernels for each in kernel.sizes]
        steps += [(loop.index, loop.block) for loop in tiles.find(self.kernels, tiles.Loop)]
        steps += [(team.reduction.index, team.size) for team in tiles.find(self.kernels, Team) if team.reduction]
        for kernel in self.kernels:
            if kernel.scatter:
                steps += [(index, kernel.threads) for index in kernel.scatter.entry_indices]
        return {size for index, size in steps if self._is_ragged(index)}

    def describe(self) -> str:
        prelude = f"prelude: map blocks to segments{', longest first' if self.sorts else ''}\n"
        return (prelude if self.has_prelude else "") + tiles.describe(self.kernels)
