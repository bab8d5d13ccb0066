"""The tile IR's nodes as Triton carries them out. They say what a block does, and Triton shares that among threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner.backends.gpu import plan
from tuner.backends.gpu.cuda.arithmetic import Arithmetic
from tuner.backends.gpu.nodes import BlockLoad, BlockProduct, GpuKernel
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Selection
from tuner.lowering.tiles import Loop, Node, find, walk
from tuner.ops.ir import show

WARP = 32


@dataclass(frozen=True)
class TileLoad(BlockLoad):
    item_bytes: int
    is_copied: bool
    """Whether it is stored as it is multiplied, so that it can be copied to shared memory in the background."""

    def note(self) -> str:
        return f"{self.count} x {self.depth}, {'copied' if self.is_copied else 'computed'}"


@dataclass(frozen=True)
class TileDot(BlockProduct):
    arithmetic: Arithmetic

    def note(self) -> str:
        return f"{self.height} x {self.width} tile, {self.arithmetic}"


@dataclass(frozen=True)
class Tile(Node):
    """A stage of plain loops, or a rank, on a piece. `loops` are over the result's indices that cut no piece."""

    loops: tuple[Loop, ...]

    def text(self) -> str:
        return f"for {', '.join(f'{each.index} by {each.block}' for each in self.loops)}:" if self.loops else ""


@dataclass(frozen=True)
class Ranking(Node):
    """Finds the best term that comes after the last one found, in a pass for each rank."""

    stage: Selection

    def text(self) -> str:
        return f"{show(read_of(self.stage.target))} = {show(self.stage.rank)}"

    def note(self) -> str:
        return "a pass for each rank"


@dataclass(frozen=True, kw_only=True)
class Kernel(GpuKernel):
    stages: int = 1
    """Of the pipeline: how many turns' operands are in shared memory, or on their way there."""
    resident: int = 0
    """If not 0, this many blocks on each multiprocessor take all the pieces in turn."""
    group_rows: int = 1
    """Tiles of rows whose blocks are launched side by side, so that they find the columns in the cache."""
    spaced: bool = False
    """Segment b's pieces are numbered from `offsets[b] // size + b`, which leaves gaps and needs no table."""
    part: tuple[str, int] | None = None
    """An index whose values share the reduction, and how many it has."""
    packs: bool = False
    """It only prepares weights, so it runs once if they are bound."""

    @property
    def parts(self) -> int:
        return self.part[1] if self.part else 1

    @property
    def maps_blocks_alone(self) -> bool:
        return self.spaced

    @property
    def shared_bytes(self) -> int:
        """An estimate. Triton settles it."""
        total = 0
        for node, around in walk(self.body):
            if isinstance(node, TileLoad):
                copies = self.stages if any(isinstance(each, Loop) for each in around) else 1
                total += copies * node.count * node.depth * node.item_bytes
        return total

    @property
    def sums(self) -> float:
        """How many a thread holds."""
        return sum(dot.height * dot.width for dot in find(self.body, TileDot)) / self.threads

    @property
    def elements(self) -> int:
        """Of the largest tile of plain loops."""
        inner = ((*tile.loops, *find(tile.body, Loop)) for tile in find(self.body, Tile))
        largest = max((math.prod(loop.block for loop in loops) for loops in inner), default=0)
        return largest * math.prod(self.chunks.values())

    def steps(self) -> list[tuple[str, int]]:
        return [*super().steps(), *((each.index, each.block) for tile in find(self.body, Tile) for each in tile.loops)]

    def resources(self) -> str:
        facts = {
            f"{self.threads // WARP} warps": True,
            f"{self.stages} stages": self.stages > 1,
            f"{self.resident} persistent blocks on each multiprocessor": self.resident,
            f"rows in groups of {self.group_rows}": self.group_rows > 1,
            f"each reduction in {self.parts} parts": self.part,
            "once, if the weights are bound": self.packs,
        }
        return ", ".join(words for words, holds in facts.items() if holds)


Plan = plan.Plan[Kernel]
