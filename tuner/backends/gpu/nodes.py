"""The tile IR's nodes as any GPU has them. Each back end's subclasses say how a block carries them out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tuner.lowering.stages import Scattering
from tuner.lowering.tiles import Dot, Line, Load, Loop, Node, Pieces, find
from tuner.ops.ir import SEGMENT, show


@dataclass(frozen=True)
class BlockLoad(Load):
    """`count` by `depth` elements of an operand."""

    count: int
    depth: int


@dataclass(frozen=True)
class BlockProduct(Dot):
    height: int
    width: int
    depth: int


@dataclass(frozen=True)
class SortedScatter(Node):
    """A scatter whose entries are sorted by their places. It takes several launches."""

    stage: Scattering
    lanes: tuple[str, ...]
    """The indices that are subscripts as they stand, and so need no sorting. The last is taken by `width`."""
    width: int

    @property
    def vector(self) -> str | None:
        return self.lanes[-1] if self.lanes else None

    @property
    def lane_widths(self) -> list[tuple[str, int]]:
        return [(index, self.width if index == self.vector else 1) for index in self.lanes]

    @property
    def entry_indices(self) -> tuple[str, ...]:
        return tuple(index for index in self.stage.indices if index not in self.lanes)

    def lines(self) -> Iterator[Line]:
        lanes = "".join(f", {index} by {width}" for index, width in self.lane_widths)
        yield 0, f"sort {', '.join((SEGMENT, *self.entry_indices))} by the place in {self.stage.target.name}"
        yield 0, f"for each place{lanes}:"
        yield 1, f"{self.stage.target.name}{show(self.stage.scatter)}"


@dataclass(frozen=True)
class GpuKernel(Pieces):
    """One launch, in which a block computes a piece; or all the launches of a scatter."""

    name: str
    threads: int

    @property
    def scatter(self) -> SortedScatter | None:
        return next(iter(find(self.body, SortedScatter)), None)

    @property
    def parts(self) -> int:
        """How many blocks share each reduction."""
        return 1

    @property
    def maps_blocks_alone(self) -> bool:
        """Whether a block can find its piece of a ragged segment with no table of the prelude's."""
        return False

    def steps(self) -> list[tuple[str, int]]:
        """Indices, each with a size at which it starts another piece or another turn."""
        entries = [(index, self.threads) for index in self.scatter.entry_indices] if self.scatter else []
        return [*self.sizes, *((loop.index, loop.block) for loop in find(self.body, Loop)), *entries]

    def resources(self) -> str:
        return f"{self.threads} threads"

    def text(self) -> str:
        return "" if self.scatter else super().text()

    def note(self) -> str:
        return "a block each"

    def lines(self) -> Iterator[Line]:
        yield 0, f"{self.name}: {self.resources()}"
        yield from ((depth + 1, text) for depth, text in super().lines())
