"""How a block's threads share a tile, a panel of shared memory, or a reduction."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tuner.backends.blocks import round_up
from tuner.lowering.stages import Operand
from tuner.ops.ir import Reduce


@dataclass(frozen=True)
class TileShape:
    """A block's results, on a grid of threads. With tensor cores, a warp is 8 down by 4 across."""

    rows: int
    columns: int
    down: int
    across: int
    run: int
    """How many of a thread's columns lie side by side."""
    tensor_cores: bool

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
    def operand_registers(self) -> int:
        return 2 * self.thread_rows + 8 if self.tensor_cores else 4 * (self.thread_rows + self.thread_columns)

    @property
    def is_even(self) -> bool:
        """Whether every thread has the same share. A warp's share is made of 16 by 16 squares."""
        rows, columns = (2, 4) if self.tensor_cores else (1, 1)
        whole_warps = not self.tensor_cores or self.down % 8 == 0
        return whole_warps and self.rows % (self.down * rows) == 0 and self.columns % (self.across * columns) == 0


@dataclass(frozen=True)
class PanelShape:
    """`count` by `depth` elements of an operand in shared memory. Its lines run as they do in the device's memory."""

    operand: Operand
    count: int
    depth: int
    along_depth: bool = True
    lanes: int = 1
    """Elements in a word: 1 for float32, 2 for bfloat16."""
    width: int = 1
    """Elements that a thread copies at once."""
    loaded_words: int = 0
    """What the vector loads for those come to."""
    ahead: bool = False
    """The next block is loaded into registers while this one is multiplied."""

    @property
    def line(self) -> int:
        return self.depth if self.along_depth else self.count

    @property
    def stride(self) -> int:
        """Words from line to line. An odd number of 16 bytes puts 8 neighbouring lines in different banks."""
        return round_up(self.line // self.lanes, 4) | 4

    @property
    def words(self) -> int:
        return self.count * self.depth // self.line * self.stride

    @property
    def copies(self) -> int:
        return self.count * self.depth // self.width

    def held_words(self, threads: int) -> int:
        return math.ceil(self.copies / threads) * self.loaded_words


@dataclass(frozen=True)
class Team:
    """The threads that share one reduction of a plain loop. Each takes `width` lanes of the index `vector`."""

    vector: str | None
    width: int
    size: int
    reduction: Reduce | None = None

    @property
    def along_reduction(self) -> bool:
        return self.reduction is not None and self.vector == self.reduction.index

    @property
    def results(self) -> int:
        return 1 if self.along_reduction else self.width

    @property
    def counts(self) -> bool:
        """Whether the terms that a condition leaves must be counted."""
        return self.reduction is not None and self.reduction.condition is not None and self.reduction.op != "sum"

    def shared_words(self, threads: int) -> int:
        return threads * self.results * (1 + self.counts) if self.size > 1 else 0
