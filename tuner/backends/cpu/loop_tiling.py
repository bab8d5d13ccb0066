"""Plain loops in the tile IR: which index goes in the lanes, and how many lanes a turn has."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.nodes import VectorLoop, VectorReduction, Vectors
from tuner.backends.cpu.schedule import LoopsSchedule
from tuner.lowering.definitions import read_of
from tuner.lowering.nest import Nest
from tuner.lowering.stages import Loops
from tuner.lowering.tiles import Loop, Node, Store, nested

VECTOR_PIECE = 64
"""Along the index in the lanes, a piece has this many elements for each of its `loop_rows`."""
_ANY_SIZE = 2**20


def vector_index(nest: Nest, stage: Loops, lanes: int) -> str | None:
    """The index that is cheapest to put across the lanes: the one that costs the fewest loads an element."""
    accesses = stage.reads if stage.reduction else [*stage.reads, read_of(stage.target)]
    prices = {"still": 0.5, "contiguous": 1.0, "scattered": 2.0 * lanes}

    def cost(index: str) -> float:
        loads = 1 + sum(prices[nest.step(read, index)] for read in accesses)
        across = 1.2 if index in stage.reduced else 1.0  # it ends in a sum across the lanes
        return across * loads / min(nest.symbols.dims[index].size or lanes, lanes)

    return min((*reversed(stage.target.dims), *stage.reduced), key=cost, default=None)


def tile_loops(
    nest: Nest, isa: Isa, stage: Loops, schedule: LoopsSchedule, chunks: Mapping[str, int]
) -> tuple[Node, ...]:
    """
    for the target's other indices:
        for vector in the vector index:          # unless the vectors run along the reduction
            total = reduction
            store value(total)
    """
    dims, reduction, index = nest.symbols.dims, stage.reduction, vector_index(nest, stage, isa.lanes)
    if index and any(dims[name].upto == index for name in stage.target.dims):
        index = stage.target.dims[-1]  # The rows of a triangle differ in length, so they cannot share a vector.
    along = reduction is not None and index == reduction.index
    vectors = None
    if index:
        banded = along and reduction is not None and reduction.condition is not None
        vectors = _vectors(isa, schedule, index, dims[index].size, chunks.get(index), banded)

    body: tuple[Node, ...] = (Store(stage.target, stage.value),)
    if reduction:
        lookahead = schedule.lookahead if not along and dims[reduction.index].ragged else 0
        body = (VectorReduction(reduction, vectors if along else None, lookahead), *body)
    if vectors and index in stage.target.dims:
        body = (VectorLoop(vectors, body=body),)
    return nested([Loop(name) for name in stage.target.dims if name != index], *body)


def _vectors(
    isa: Isa, schedule: LoopsSchedule, index: str, size: int | None, chunk: int | None, banded: bool
) -> Vectors:
    """No vector is much wider than the index is long. If `banded`, a condition may end the loop anywhere."""
    longest = min(size or _ANY_SIZE, chunk or _ANY_SIZE)
    register = max(2, min(isa.lanes, 1 << (longest - 1).bit_length()))
    lanes = max(register, min(isa.lanes * schedule.loop_vectors, longest // register * register))
    parts = tuple(1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1)
    if size and size % lanes == 0 and (chunk or lanes) % lanes == 0 and not banded:
        return Vectors(index, parts, register, "none", 0)
    if schedule.loop_tail == "split":
        return Vectors(index, parts, register, "split", register)
    return Vectors(index, parts, register, "pad", parts[0] if isa.name == "avx512" else register)
