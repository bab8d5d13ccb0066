"""A CPU kernel in the tile IR. Two plans of one operator and target are equal only if their code is."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ragtune.runtime.target import Target
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.microkernels.record import MicroKernel
from tuner.backends.cpu.nodes import Jam, NarrowRows, PanelsLoad, SegmentsInLanes, TileDot, VectorLoop, VectorReduction
from tuner.backends.cpu.schedule import DriverSchedule
from tuner.lowering.definitions import Symbols
from tuner.lowering.guards import Guard, chosen, describe_guard
from tuner.lowering.nest import Group, Nest
from tuner.lowering.tiles import ByLength, Launch, Loop, Pieces, TiledStage, describe, find, walk
from tuner.ops.ir import Dim, Program
from tuner.ops.samples import Lengths


@dataclass(frozen=True)
class Variant:
    """One algorithm, for the segments that its guard chooses."""

    launches: tuple[Launch, ...]
    guard: Guard
    storage_multiple: int
    nest: Nest = field(compare=False)
    isa: Isa
    is_short: bool = field(default=False, compare=False)
    """Whether it is the short side of a portfolio."""

    @property
    def symbols(self) -> Symbols:
        return self.nest.symbols

    @property
    def dims(self) -> Mapping[str, Dim]:
        return self.symbols.dims

    @property
    def pieces(self) -> list[Pieces]:
        return [node for launch in self.launches for node in launch.body if isinstance(node, Pieces)]

    def chunks(self, group: Group) -> dict[str, int]:
        return next(pieces.chunks for pieces in self.pieces if pieces.group is group)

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
        sizes = {self.isa.lanes, *(edge for each in self.guard for edge in (each.low, each.high) if edge)}
        sizes |= {dim.block for dim in self.dims.values() if dim.block}
        for node, _ in walk(self.launches):
            match node:
                case Pieces():
                    # Along the lanes a piece is many turns long, and ends as the last turn does.
                    lanes = {loop.vectors.index for loop in find(node.body, VectorLoop)}
                    lanes |= {loop.index for loop in find(node.body, NarrowRows) if not loop.minor}
                    sizes |= {size for index, size in node.sizes if self.dims[index].ragged and index not in lanes}
                case Loop() if self.dims[node.index].ragged:
                    sizes.add(node.block)
                case Jam():
                    sizes.add(node.rows)
                case NarrowRows():
                    sizes.add(node.lanes // (self.dims[node.minor].size or 1 if node.minor else 1))
                case SegmentsInLanes():
                    sizes.add(node.rows)
                case ByLength():
                    sizes.add(node.threshold)
                case TileDot():
                    sizes |= {node.tile.rows, node.tile.width}
                case VectorLoop(vectors=vectors) | VectorReduction(along=vectors) if vectors:
                    sizes.add(vectors.lanes)
        return sizes - {1}


@dataclass(frozen=True)
class Plan:
    variants: tuple[Variant, ...]
    """Each segment is chosen by exactly one."""
    driver: DriverSchedule
    target: Target = field(compare=False)

    @property
    def isa(self) -> Isa:
        return self.variants[0].isa

    @property
    def program(self) -> Program:
        return self.variants[0].symbols.program

    @property
    def launches(self) -> list[Launch]:
        return [launch for variant in self.variants for launch in variant.launches]

    @property
    def micro_kernels(self) -> list[MicroKernel]:
        used = {dot.tile.kernel for dot in find(self.launches, TileDot)}
        return sorted(used, key=lambda kernel: (kernel.extension or "", kernel.name))

    def boundaries(self) -> set[int]:
        return {size for variant in self.variants for size in variant.boundaries()}

    def reached(self, lengths: Lengths) -> Hashable:
        """Equal for plans that run the same code on each segment of these lengths."""
        parts = []
        for variant in self.variants:
            own = chosen(variant.guard, lengths)
            longest = max(each[own].max(initial=0) for each in lengths.values())
            tiny = find(variant.launches, SegmentsInLanes)
            if len(tiny) == len(variant.pieces) == 1 and longest <= tiny[0].rows:
                code: Hashable = tiny[0], variant.pieces[0].group.stages
            else:
                code = variant.launches, variant.storage_multiple
            parts += [(own.tobytes(), code)] if own.any() else []
        return self.driver, *parts

    def describe(self) -> str:
        texts = []
        for variant in self.variants:
            text = describe(variant.launches)
            texts.append(f"{describe_guard(variant.guard)}:\n{textwrap.indent(text, '  ')}" if variant.guard else text)
        return "\n".join(texts)
