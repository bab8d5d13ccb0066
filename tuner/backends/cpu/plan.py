"""A CPU kernel in the tile IR. Two plans of one operator and target are equal only if their code is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ragtune.runtime.target import Target
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.microkernels.record import MicroKernel
from tuner.backends.cpu.nodes import PanelsLoad, TileDot, VectorLoop, VectorReduction
from tuner.backends.cpu.schedule import DriverSchedule
from tuner.lowering.definitions import Symbols
from tuner.lowering.nest import Group, Nest
from tuner.lowering.tiles import ByLength, Launch, Loop, Pieces, TiledStage, find, walk
from tuner.ops.ir import Dim, Program


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    driver: DriverSchedule
    nest: Nest = field(compare=False)
    target: Target = field(compare=False)
    isa: Isa

    @property
    def symbols(self) -> Symbols:
        return self.nest.symbols

    @property
    def dims(self) -> Mapping[str, Dim]:
        return self.symbols.dims

    @property
    def program(self) -> Program:
        return self.symbols.program

    @property
    def storage_multiple(self) -> int:
        return self.driver.storage_multiple

    @property
    def pieces(self) -> list[Pieces]:
        return [node for launch in self.launches for node in launch.body if isinstance(node, Pieces)]

    def chunks(self, group: Group) -> dict[str, int]:
        return next(pieces.chunks for pieces in self.pieces if pieces.group is group)

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        used = {dot.tile.kernel for dot in find(self.launches, TileDot)}
        return sorted(used, key=lambda kernel: (kernel.extension or "", kernel.name))

    @property
    def bound_loads(self) -> dict[str, PanelsLoad]:
        """The weights that are packed ahead of a call, by the tensor that they help to compute."""
        return {
            tiled.stage.target.name: load
            for tiled in find(self.launches, TiledStage)
            for load in find(tiled.body, PanelsLoad)
            if load.place == "bound"
        }

    def boundaries(self) -> set[int]:
        """The lengths at which the code takes another path."""
        sizes = {self.isa.lanes}
        for node, _ in walk(self.launches):
            match node:
                case Pieces():
                    # Along the lanes a piece is many turns long, and ends as the last turn does.
                    lanes = {loop.vectors.index for loop in find(node.body, VectorLoop)}
                    sizes |= {size for index, size in node.sizes if self.dims[index].ragged and index not in lanes}
                case Loop() if self.dims[node.index].ragged:
                    sizes.add(node.block)
                case ByLength():
                    sizes.add(node.threshold)
                case TileDot():
                    sizes |= {node.tile.rows, node.tile.width}
                case VectorLoop(vectors=vectors) | VectorReduction(along=vectors) if vectors:
                    sizes.add(vectors.lanes)
        return sizes - {1}
