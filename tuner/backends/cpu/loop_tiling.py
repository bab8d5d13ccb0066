"""Plain loops in the tile IR: their order, their vectors, and the rows that go through a reduction together."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.lanes import narrow_rows, vector_index
from tuner.backends.cpu.nodes import Jam, NarrowRows, ScanLoop, VectorLoop, VectorReduction, Vectors
from tuner.backends.cpu.schedule import LoopsSchedule
from tuner.lowering.algebra import reads
from tuner.lowering.nest import Nest
from tuner.lowering.stages import TOTAL, Loops, Scan, is_all_or_nothing
from tuner.lowering.tiles import Loop, Node, Store, nested
from tuner.ops.ir import Dim, Read, Reduce, free_indices

VECTOR_PIECE = 64
"""Along the index in the lanes, a piece has this many elements for each of its `loop_rows`."""
_ANY_SIZE = 2**20
_WINDOW_WORDS = 1 << 16
"""A scan's scratch, which should stay in the second-level cache."""
_BLOCK_WORDS_AHEAD = 4096
"""A segment that is long enough to be cut into blocks comes from beyond the caches."""
_SHALLOW_DOT = 16
"""Up to this depth, a dot product is mostly the adding up of its lanes."""
_MOST_REGISTERS = 8
_MOST_DOTS = 8
"""Each reads a row of its own, and a CPU follows only so many streams."""


def tile_loops(
    nest: Nest, isa: Isa, stage: Loops, schedule: LoopsSchedule, chunks: Mapping[str, int]
) -> tuple[Node, ...]:
    tiler = _LoopTiler(nest, isa, stage, schedule, chunks)
    if isinstance(stage.reduction, Scan):
        return tiler.scan(stage.reduction)
    return (stage.reduction and tiler.thin_product(stage.reduction)) or tiler.narrow() or tiler.plain()


class _LoopTiler:
    def __init__(self, nest: Nest, isa: Isa, stage: Loops, schedule: LoopsSchedule, chunks: Mapping[str, int]) -> None:
        self.nest, self.isa, self.stage, self.schedule, self.chunks = nest, isa, stage, schedule, chunks
        self.dims, self.store = nest.symbols.dims, Store(stage.target, stage.value)
        self.index = vector_index(nest, stage, isa, schedule.lanes)

    def plain(self) -> tuple[Node, ...]:
        """
        for the target's other indices:
            for vector in the vector index:          # unless the vectors run along the reduction
                total = reduction
                store value(total)
        """
        index, reduction, body = self.index, self.stage.reduction, tuple[Node, ...]((self.store,))
        along = reduction is not None and index == reduction.index
        vectors = self._vectors(index, self.schedule.loop_vectors) if index else None
        if reduction:
            dim = self.dims[reduction.index]
            lookahead = self.schedule.lookahead or (self._block_lookahead() if dim.within else 0)
            lookahead = lookahead if dim.ragged and not along else 0
            body = (VectorReduction(reduction, vectors if along else None, lookahead), *body)
        return self._outer_loops([index], *((VectorLoop(vectors, body=body),) if vectors and not along else body))

    def _block_lookahead(self) -> int:
        width = math.prod(self.dims[name].size or 1 for name in self.stage.target.dims)
        return min(max(_BLOCK_WORDS_AHEAD // width, 16), 256)

    def scan(self, scan: Scan) -> tuple[Node, ...]:
        """
        for the target's other indices, for vector in the vector index:
            for row: total = the last row's, and one more term; store value(total)
        """
        body: Node = ScanLoop(scan, body=(self.store,))
        if self.index:
            fitting = _WINDOW_WORDS // ((scan.window.width or 1) * self.isa.lanes)
            body = VectorLoop(self._vectors(self.index, max(1, min(self.schedule.loop_vectors, fitting))), body=(body,))
        return self._outer_loops([self.index, scan.window.row], body)

    def narrow(self) -> tuple[Node, ...] | None:
        found = narrow_rows(self.nest, self.stage, self.isa) if self.schedule.narrow_rows else None
        if not found or self.schedule.lanes != "auto":
            return None
        index, minor = found
        if minor and self.chunks.get(minor, _ANY_SIZE) < (self.dims[minor].size or 1):
            return None
        wanted = self.schedule.narrow_rows * (self.dims[minor].size or 1 if minor else 1)
        wanted = max(wanted, 4 * self.isa.lanes) if self.dims[index].within else wanted  # Blocks are long.
        lanes = min(max(1 << (wanted - 1).bit_length(), self.isa.lanes), _MOST_REGISTERS * self.isa.lanes)
        return self._outer_loops(
            [index, minor], NarrowRows(index, minor, lanes, self.stage.reduction, body=(self.store,))
        )

    def thin_product(self, reduction: Reduce) -> tuple[Node, ...] | None:
        """A product that has too few rows to pay for copying. Its large operand is read where it lies, and in order.

        for the large operand's indices:             # a vector of them at a time, along the last
            for the rows, a few at a time:
                total = reduction                    # with its lanes along the reduction, each lane is a dot product
                store value(total)
        """
        schedule, dims, along = self.schedule, self.dims, self.index == reduction.index
        bound = free_indices(reduction.condition) if reduction.condition else frozenset()
        free = [name for name in reversed(self.stage.target.dims) if name not in bound and self._has_rows(name)]
        moving = [read for read in reads(reduction.term) if reduction.index in free_indices(read)]
        if reduction.op != "sum" or any(dims[name].upto for name in self.stage.target.dims):
            return None
        shared = [
            name for name in (free if along else [self.index]) if any(name not in free_indices(r) for r in moving)
        ]
        large = [(name, read) for name in shared for read in moving if name and name in free_indices(read)]
        if not large:
            return None
        index, operand = max(large, key=lambda pair: self._length(pair[0]))
        rows = [name for name in free if name not in free_indices(operand)]
        # Shallow dot products gain more by sharing their shuffles than rows would by sharing their loads.
        is_shallow = along and (dims[reduction.index].size or _ANY_SIZE) <= _SHALLOW_DOT
        jams = schedule.jam_rows > 1 and not is_shallow
        row = max(rows, key=lambda name: dims[name].size or 1, default=None) if jams else None
        order = sorted((name for name in self.stage.target.dims if name != row), key=lambda n: self._depth(operand, n))
        # A sum down rows that hold several heads takes a few rows at a time through all of them.
        heads = [name for name in order if self._depth(operand, reduction.index) < self._depth(operand, name)]
        resumes = not along and bool(dims[reduction.index].within) and self.stage.value == TOTAL
        resumes = resumes and any(name != index and name not in rows and self._has_rows(name) for name in heads)
        if not (along or row or resumes):
            return None

        height = min(schedule.jam_rows, dims[row].size or _ANY_SIZE) if row else 1
        count = 1 << max(schedule.jam_sums // height, 1).bit_length() - 1
        lookahead = schedule.fetch_rows if (along or dims[reduction.index].ragged) and not is_shallow else 0
        inner = VectorReduction(reduction, self._vectors(reduction.index, 1) if along else None, lookahead, resumes)
        body = self._jammed(row, height, inner, self.store) if row else (inner, self.store)
        for name in reversed(order):
            if name != index:
                body = (Loop(name, body=body),)
            else:
                body = (VectorLoop(self._dots(name, count) if along else self._vectors(name, count), body=body),)
        if resumes:
            (blocks,) = body
            assert isinstance(blocks, Loop)
            return nested([blocks, Loop(reduction.index, schedule.sum_rows)], *blocks.body)
        return body

    def _has_rows(self, index: str) -> bool:
        dim = self.dims[index]
        return dim.size != 1 and not dim.counts_blocks and self.chunks.get(index) != 1

    def _length(self, index: str) -> float:
        dim = self.dims[index]
        return 1 if dim.offsets in self.nest.short else dim.size or _ANY_SIZE

    def _depth(self, operand: Read, index: str) -> int:
        """Where the index's loop goes: blocks first, then the operand's indices in their order in memory."""
        if self.dims[index].counts_blocks:
            return -1
        order = [operand.subscripts[axis] for axis in self.nest.stored_order(operand.tensor)]
        return next((at for at, subscript in enumerate(order) if index in free_indices(subscript)), len(order))

    def _jammed(self, row: str, height: int, *body: Node) -> tuple[Node, ...]:
        size = None if row in self.chunks else self.dims[row].size
        rest = size % height if size else 1
        return Jam(row, height, body=body), *([Jam(row, rest, height, body=body)] if rest else [])

    def _outer_loops(self, inner: list[str | None], *body: Node) -> tuple[Node, ...]:
        return nested([Loop(name) for name in self.stage.target.dims if name not in inner], *body)

    def _dots(self, index: str, count: int) -> Vectors:
        """A lane for each of a few dot products."""
        size = self.dims[index].size
        lanes = max(2, min(count, _MOST_DOTS, 1 << ((size or _ANY_SIZE) - 1).bit_length()))
        whole = size and size % lanes == 0 and self.chunks.get(index, lanes) % lanes == 0
        return Vectors(index, (lanes,), lanes, "none", 0) if whole else Vectors(index, (lanes,), lanes, "pad", lanes)

    def _vectors(self, index: str, count: int) -> Vectors:
        reduction = self.stage.reduction
        banded = reduction and reduction.index == index and reduction.condition and not is_all_or_nothing(reduction)
        return vectors_along(
            self.isa, self.dims[index], self.chunks.get(index), count, self.schedule.loop_tail, bool(banded)
        )


def vectors_along(isa: Isa, dim: Dim, chunk: int | None, count: int, tail: str, banded: bool) -> Vectors:
    """No vector is much wider than the index is long. `banded` says that a condition may end the loop anywhere."""
    index, size = dim.name, dim.size
    longest = min(size or _ANY_SIZE, chunk or _ANY_SIZE)
    register = max(2, min(isa.lanes, 1 << (longest - 1).bit_length()))
    lanes = max(register, min(isa.lanes * count, longest // register * register))
    parts = tuple(1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1)
    if size and size % lanes == 0 and (chunk or lanes) % lanes == 0 and not banded:
        return Vectors(index, parts, register, "none", 0)
    if tail == "split":
        return Vectors(index, parts, register, "split", register)
    return Vectors(index, parts, register, "pad", parts[0] if isa.name == "avx512" else register)
