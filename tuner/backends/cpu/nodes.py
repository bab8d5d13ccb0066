"""The tile IR's nodes as a CPU carries them out: packed operands, register tiles and vector loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tuner.backends.blocks import round_up
from tuner.backends.cpu.microkernels.record import MicroKernel
from tuner.lowering.definitions import Route, read_of
from tuner.lowering.quantised import Quantised
from tuner.lowering.stages import Scan, Scattering, Selection
from tuner.lowering.tiles import Dot, Load, Node, Reduction, walk
from tuner.ops.ir import Reduce, show

ROW_HEADER = 16
"""Words before the first packed row. The last of them is its scale."""
SHALLOW = 128
"""Up to this depth, storing a tile is a large part of its time."""

Place = Literal["in place", "scratch", "bound"]
Prefetch = Literal["next panel", "next rows", "next segment", "next head", "result"]


@dataclass(frozen=True)
class RegisterTile:
    """The sums that are held in registers: `rows` by `vectors` registers of `lanes`."""

    kernel: MicroKernel
    rows: int
    vectors: int
    lanes: int
    unroll: int
    tail_step: int = 1
    """A short last tile has code for multiples of this many rows."""
    padded: bool = False
    """Whether a short tile may read past its last row."""
    streams: int = 1
    """A tile that is alone on its panel takes a step from each of this many parts of it in turn."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> list[int]:
        """The row counts that get code of their own. Without padding, a height of 1 takes what is left."""
        return sorted({self.rows, *range(self.tail_step, self.rows, self.tail_step), *([] if self.padded else [1])})

    def widths(self, columns: int | None) -> list[int]:
        """The vector counts that get code of their own, for this many columns or for any number."""
        if columns is None:
            return list(range(1, self.vectors + 1))
        needed = math.ceil(columns / self.lanes)
        return sorted({min(needed, self.vectors), needed % self.vectors} - {0})

    def resized(self, rows: int, vectors: int) -> RegisterTile:
        """Only the whole tile is unrolled."""
        whole = (rows, vectors) == (self.rows, self.vectors)
        return self if whole else replace(self, rows=rows, vectors=vectors, unroll=1)

    def narrowed(self, vectors: int) -> RegisterTile:
        """A narrower tile has registers for more rows, and needs 8 sums in flight to hide their latency."""
        return self.resized(max(self.rows, min(8, self.rows * self.vectors // vectors)), vectors)


@dataclass(frozen=True)
class BlockLoad(Load):
    """Up to `items` rows or columns, over up to `depth` steps of the reduction."""

    tile: RegisterTile
    items: int
    depth: int
    place: Place
    """Where the tile reads it. What is bound was packed ahead of the call."""
    along_depth: bool
    """Whether a copy loads its vectors along the reduction."""
    banded: str | None = None
    """An index whose block a condition chose, so that it may start and stop anywhere."""

    @property
    def depth_words(self) -> int:
        return round_up(math.ceil(self.depth / self.tile.kernel.packing.depth), self.tile.lanes)

    @property
    def words(self) -> int:
        """Of a thread's scratch. A load that copies nothing needs none."""
        return 0

    def text(self) -> str:
        return f"{'pack' if self.place == 'scratch' else 'read'} {show(self.operand.term)}"


@dataclass(frozen=True)
class RowsLoad(BlockLoad):
    """The side that a tile broadcasts."""

    @property
    def stride(self) -> int:
        """Words from one packed row to the next. A spare cache line holds a scale, and spreads rows over the cache."""
        words = self.depth_words
        return words + ROW_HEADER if self.tile.kernel.packing.scaled or words % 256 == 0 else words

    @property
    def words(self) -> int:
        return ROW_HEADER + ((self.items + 16) * self.stride if self.place == "scratch" else 0)

    def note(self) -> str:
        return "into rows" if self.place == "scratch" else self.place


@dataclass(frozen=True)
class PanelsLoad(BlockLoad):
    """The side that a tile loads as vectors, in panels of the tile's width."""

    streams: bool = False
    """Each call copies it step by step from beyond the caches, as the `b` of a plain `a @ b`."""
    prefetch: bool = False

    @property
    def header(self) -> int:
        return 2 * self.tile.width if self.tile.kernel.packing.scaled else 0

    @property
    def panel_words(self) -> int:
        # Without the spare step, one step of every streamed panel would fall in the same sets of the cache.
        steps = self.depth_words + 1 if self.streams else self.depth_words
        return self.header + steps * self.tile.width

    @property
    def words(self) -> int:
        return math.ceil(self.items / self.tile.width) * self.panel_words if self.place == "scratch" else 0

    def note(self) -> str:
        panels = f"panels of {self.tile.width}"
        return {"in place": self.place, "scratch": f"into {panels}", "bound": f"{panels}, packed by bind"}[self.place]


@dataclass(frozen=True, kw_only=True)
class QuantisedLoad(PanelsLoad):
    """Bound panels of stored integers. quantised_panels.py has their layout."""

    form: Quantised
    few_rows: int
    """Up to this many rows, tiles unpack it in registers. More share a panel that is unpacked once."""

    @property
    def header(self) -> int:
        return 0

    @property
    def raised_by(self) -> int:
        """What each integer has added as it is stored. With 8, a half of a byte needs no sign to become a byte."""
        return 8 if self.form.bits == 4 and self.tile.kernel.packing.scaled else 0

    @property
    def group_header(self) -> int:
        return self.tile.width * (2 if self.tile.kernel.packing.row_bias else 1)

    @property
    def group_words(self) -> int:
        return self.group_header + self.form.group * self.form.bits // 32 * self.tile.width

    @property
    def panel_words(self) -> int:
        return self.depth // self.form.group * self.group_words

    def note(self) -> str:
        return f"{super().note()} as int{self.form.bits}, unpacked in registers for up to {self.few_rows} rows"


@dataclass(frozen=True)
class TileDot(Dot):
    """A block's product, a register tile at a time."""

    tile: RegisterTile
    stationary: str = "rows"
    """The side whose block stays in cache. A tile of the other side is used against all of it."""
    narrows: bool = False
    """Whether a panel of fewer vectors has taller tiles."""
    prefetch: tuple[Prefetch, ...] = ()

    def note(self) -> str:
        tile = self.tile
        facts = [f"{tile.rows} x {tile.width} tile", tile.kernel.name]
        if tile.unroll > 1:
            facts.append(f"unrolled {tile.unroll} times")
        if tile.streams > 1:
            facts.append(f"in {tile.streams} streams")
        if self.body:
            facts.append(f"{self.stationary} stay in cache")
        if self.prefetch:
            facts.append(f"prefetch: {', '.join(self.prefetch)}")
        return ", ".join(facts)


@dataclass(frozen=True)
class Vectors:
    """How a plain loop goes along an index, in vectors."""

    index: str
    parts: tuple[int, ...]
    """The lanes of one whole turn, as powers of two, which LLVM splits into registers well."""
    register: int
    """The lanes of one register, or fewer for a short index."""
    tail: Literal["none", "split", "pad"]
    """With `pad` there are no whole turns: one loop runs under a mask."""
    masked: int
    """The lanes of a turn under a mask."""

    @property
    def lanes(self) -> int:
        return sum(self.parts)

    def __str__(self) -> str:
        if self.tail == "pad":
            return f"{self.masked} lanes under a mask"
        return f"{self.lanes} lanes" + (f", then {self.masked} under a mask" if self.tail == "split" else "")


@dataclass(frozen=True)
class VectorLoop(Node):
    vectors: Vectors

    def text(self) -> str:
        return f"for {self.vectors.index}:"

    def note(self) -> str:
        return str(self.vectors)


@dataclass(frozen=True)
class VectorReduction(Reduction):
    along: Vectors | None
    """Set if the lanes run along the reduction, which then ends in a sum across them."""
    lookahead: int = 0
    """Rows ahead that it fetches."""
    resumes: bool = False
    """It takes one block of its index, and adds what the earlier blocks left in the target."""

    def note(self) -> str:
        facts = [str(self.along)] if self.along else []
        return ", ".join(facts + ([f"prefetch {self.lookahead} rows ahead"] if self.lookahead else []))


@dataclass(frozen=True)
class Jam(Node):
    """A loop that is unrolled and jammed: its rows go through the body together, and share what they load."""

    index: str
    rows: int
    after: int = 0
    """It takes what a `Jam` of this many rows left over."""

    def text(self) -> str:
        return f"for {'the rest of ' if self.after else ''}{self.index}{f' by {self.rows}' if self.rows > 1 else ''}:"

    def note(self) -> str:
        return "in registers together" if self.rows > 1 else ""


@dataclass(frozen=True)
class NarrowRows(Node):
    """Several rows of a segment lie in one vector, under a mask, so that a short segment takes no branch.

    With a reduction, that runs over the rows, and the body sees its result. Without, the body sees the rows.
    """

    index: str
    minor: str | None
    """The index along a row, unless a row is one number."""
    lanes: int
    reduction: Reduce | None

    def text(self) -> str:
        return f"total = {show(self.reduction)}" if self.reduction else f"for {self.index}:"

    def note(self) -> str:
        return f"{self.index}{f' and {self.minor}' if self.minor else ''} in {self.lanes} lanes under a mask"


@dataclass(frozen=True)
class SegmentsInLanes(Node):
    """Segments of up to `rows` rows go through all of a group's stages together. The nodes after it take the others."""

    rows: int
    segments: int
    """That share a vector."""

    def text(self) -> str:
        return f"if its length <= {self.rows}, all that follows stays in registers"

    def note(self) -> str:
        return f"{self.segments} segments in the lanes"


@dataclass(frozen=True)
class ScanLoop(Node):
    """The loop over a scan's rows. The body sees each row's total."""

    scan: Scan

    def text(self) -> str:
        return f"for {self.scan.window.row}, with total = {show(self.scan)}:"

    def note(self) -> str:
        return "a scan"


@dataclass(frozen=True)
class RankLoop(Node):
    """One pass over the terms of a rank, which stores all its places."""

    stage: Selection
    along: int
    """The lanes that run along the terms. With 0, each lane is a result of its own."""

    def text(self) -> str:
        return f"{show(read_of(self.stage.target))} = {show(self.stage.rank)}"

    def note(self) -> str:
        return f"{self.along} terms at a time" if self.along else "a result in each lane"


@dataclass(frozen=True)
class ScatterLoop(Node):
    stage: Scattering
    vectors: Vectors | None
    """Along a row of the target."""
    lookahead: int
    shared: bool
    """Whether threads share the target's rows."""

    def text(self) -> str:
        return f"for {', '.join(self.stage.indices) or 'once'}: {self.stage.target.name}{show(self.stage.scatter)}"

    def note(self) -> str:
        facts = [str(self.vectors or ""), "each thread takes its own rows" if self.shared else ""]
        return ", ".join(filter(None, [*facts, f"prefetch {self.lookahead} rows ahead" if self.lookahead else ""]))


@dataclass(frozen=True)
class SortKeys(Node):
    route: Route

    def text(self) -> str:
        return f"sort {', '.join(self.route.rows.dims)} by {show(self.route.key)}, into the rows {self.route.row}"


def vectors_of(nodes: Sequence[Node]) -> Vectors | None:
    """Of a stage of plain loops: those that its terms are computed in. One that computes a single number has none."""
    found = None
    for node, _ in walk(nodes):
        if isinstance(node, VectorLoop | VectorReduction):
            found = node.vectors if isinstance(node, VectorLoop) else node.along or found
    return found
