"""The tile IR's nodes as OpenCL carries them out: how a block's threads share a tile, a panel or a reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner.backends.blocks import round_up
from tuner.backends.gpu import plan
from tuner.backends.gpu.nodes import BlockLoad, BlockProduct, GpuKernel
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Selection
from tuner.lowering.tiles import Node, Softmax, find
from tuner.ops.ir import Reduce, show

_SPARE_REGISTERS = 48
"""For addresses, positions and the terms around a product."""


@dataclass(frozen=True)
class TileShape:
    """A block's sums, on a grid of threads."""

    rows: int
    columns: int
    down: int
    across: int
    run: int
    """How many of a thread's columns lie side by side."""

    @property
    def thread_rows(self) -> int:
        return self.rows // self.down

    @property
    def thread_columns(self) -> int:
        return self.columns // self.across

    @property
    def sums(self) -> int:
        return self.thread_rows * self.thread_columns

    @property
    def is_even(self) -> bool:
        """Whether every thread has the same share."""
        return self.rows % self.down == 0 and self.columns % self.across == 0


@dataclass(frozen=True)
class SharedLoad(BlockLoad):
    """In shared memory, as float32. Its lines run as they do in the device's memory."""

    start: int
    """Its first word."""
    along_depth: bool = True
    width: int = 1
    """Elements that a thread copies at once."""
    held_words: int = 0
    """If not 0, each thread loads this much of the next block into registers while this one is multiplied."""

    @property
    def line(self) -> int:
        return self.depth if self.along_depth else self.count

    @property
    def stride(self) -> int:
        """Words from line to line. An odd number of 16 bytes puts 8 neighbouring lines in different banks."""
        return round_up(self.line, 4) | 4

    @property
    def end(self) -> int:
        return self.start + self.count * self.depth // self.line * self.stride

    @property
    def copies(self) -> int:
        return self.count * self.depth // self.width

    def turns(self, threads: int) -> int:
        return math.ceil(self.copies / threads)

    def text(self) -> str:
        return f"share {show(self.operand.term)}"

    def note(self) -> str:
        ahead = ", loaded a turn ahead" if self.held_words else ""
        return f"{self.count} x {self.depth}, {self.width} at a load{ahead}"


@dataclass(frozen=True)
class BlockDot(BlockProduct):
    tile: TileShape

    def note(self) -> str:
        tile = self.tile
        share = f"{tile.thread_rows} x {tile.thread_columns} a thread"
        return f"{tile.rows} x {tile.columns} tile, {share}"


@dataclass(frozen=True)
class BlockSoftmax(Softmax):
    weights: SharedLoad
    """Where they wait for the next product."""
    exchange: range
    """The shared words through which the threads of a row combine their maxima and denominators."""


@dataclass(frozen=True)
class Team(Node):
    """Plain loops. `size` threads share one reduction, and each takes `width` lanes of the index `vector`."""

    vector: str | None
    width: int
    size: int
    reduction: Reduce | None = None
    exact: bool = False
    """The reduction's terms are int64."""

    @property
    def along_reduction(self) -> bool:
        return self.reduction is not None and self.vector == self.reduction.index

    @property
    def results(self) -> int:
        return 1 if self.along_reduction else self.width

    @property
    def counts(self) -> bool:
        """Whether the terms that a condition leaves must be counted."""
        if self.reduction is None or self.reduction.condition is None:
            return False
        return self.reduction.op not in ("sum", "int_sum")

    def shared_words(self, threads: int) -> int:
        return threads * self.results * (1 + self.exact + self.counts) if self.size > 1 else 0

    def text(self) -> str:
        return f"for {self.vector} by {self.width}:" if self.vector else ""

    def note(self) -> str:
        return f"{self.size} threads share a total" if self.size > 1 else ""


@dataclass(frozen=True, kw_only=True)
class Ranking(Team):
    """A team for each row. Each thread keeps the best `ranks` of its own terms in a heap."""

    stage: Selection
    ranks: int
    in_shared: bool = True
    """Otherwise the heaps are in the device's memory, in the intermediate that `heaps` names."""

    @property
    def heaps(self) -> str:
        return f"@heaps of {self.stage.target.name}"

    @property
    def slot_words(self) -> int:
        """A place and a key."""
        return 3 if self.exact else 2

    def shared_words(self, threads: int) -> int:
        return threads * self.ranks * self.slot_words if self.in_shared else 0

    def text(self) -> str:
        return f"{show(read_of(self.stage.target))} = {show(self.stage.rank)}"

    def note(self) -> str:
        heaps = f"{self.size} threads share a row, each with a heap" if self.size > 1 else "a thread a row, with a heap"
        return f"{heaps} of {self.ranks} in {'shared' if self.in_shared else 'device'} memory"


@dataclass(frozen=True)
class Kernel(GpuKernel):
    @property
    def shared_words(self) -> int:
        if self.scatter:
            return 2 * self.threads  # a place each
        ends = [load.end for load in find(self.body, SharedLoad)]
        ends += [softmax.exchange.stop for softmax in find(self.body, BlockSoftmax)]
        return max(ends + [team.shared_words(self.threads) for team in find(self.body, Team)])

    @property
    def registers(self) -> int:
        """An estimate, for a thread."""
        tiles = [dot.tile for dot in find(self.body, BlockDot)]
        operands = max((4 * (t.thread_rows + t.thread_columns) for t in tiles), default=0)
        held = sum(load.held_words for load in find(self.body, SharedLoad))
        statistics = 2 * tiles[-1].thread_rows if find(self.body, BlockSoftmax) else 0
        return sum(tile.sums for tile in tiles) + operands + held + statistics + _SPARE_REGISTERS

    def steps(self) -> list[tuple[str, int]]:
        teams = [(team.reduction.index, team.size) for team in find(self.body, Team) if team.reduction]
        return [*super().steps(), *teams]

    def resources(self) -> str:
        return f"{super().resources()}, {4 * self.shared_words:,} bytes of shared memory"


Plan = plan.Plan[Kernel]
