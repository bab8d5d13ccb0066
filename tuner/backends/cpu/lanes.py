"""Which index of a stage of plain loops goes in the lanes of a vector."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Literal

from tuner.backends.cpu.isa import Isa
from tuner.lowering.algebra import coefficient, reads
from tuner.lowering.definitions import read_of
from tuner.lowering.nest import Nest
from tuner.lowering.stages import TOTAL, UNLESS, Loops, Scan, Selection
from tuner.ops.ir import Apply, Expr, Index, Read, Reduce, children, free_indices, walk

Lanes = Literal["auto", "result", "reduction"]
_LONGEST_STRIDE = 4
_FEW = 2
_USUAL_STEPS = 64
"""Of a reduction whose length is not known."""


def stride_of(nest: Nest, read: Read, index: str) -> int | None:
    """Elements between neighbours along the index, if that is a constant and the read stays inside an argument."""
    symbols = nest.symbols
    dims = [symbols.dims[name] for name in symbols.tensors[read.tensor].dims]
    moving = [at for at, subscript in enumerate(read.subscripts) if index in free_indices(subscript)]
    if len(moving) != 1 or not symbols.is_argument(read.tensor) or symbols.unproven(read):
        return None
    slope, inner = coefficient(read.subscripts[moving[0]], index), [dim.size or 0 for dim in dims[moving[0] + 1 :]]
    return (slope or 0) * math.prod(inner) or None


def short_stride(nest: Nest, isa: Isa, read: Read, index: str) -> int | None:
    """A stride at which it is cheaper to load everything and shuffle than to fetch each element."""
    stride = stride_of(nest, read, index) or 0
    return stride if 1 < stride <= _LONGEST_STRIDE and isa.has_masks else None


@functools.lru_cache(maxsize=4096)
def vector_index(nest: Nest, stage: Loops, isa: Isa, choice: Lanes = "auto") -> str | None:
    """Of those that the choice allows, the index that costs the fewest loads an element."""
    dims, reduction = nest.symbols.dims, stage.reduction
    accesses = stage.reads if reduction else [*stage.reads, read_of(stage.target)]
    steps = dims[reduction.index].size or _USUAL_STEPS if reduction else 1

    def price(read: Read, index: str) -> float:
        step = nest.step(read, index)
        if step != "scattered":
            return 0.5 if step == "still" else 1.0
        once = steps if reduction and reduction.index not in free_indices(read) else 1
        return 2.0 * (short_stride(nest, isa, read, index) or isa.lanes) / once

    def cost(index: str) -> float:
        loads = 1 + sum(price(read, index) for read in accesses if read not in rare)
        across = 1.2 if index in stage.reduced else 1.0  # it ends in a sum across the lanes
        filled = _FEW if dims[index].offsets in nest.short else dims[index].size or isa.lanes
        return across * loads / min(filled, isa.lanes)

    rare = [
        read for term in stage.terms for node in walk(term) if _is_unless(node) for read in reads(children(node)[2])
    ]
    result = [name for name in reversed(stage.target.dims) if not dims[name].counts_blocks]
    if isinstance(reduction, Scan):
        return min(
            (name for name in result if name != reduction.window.row and dims[name].size != 1), key=cost, default=None
        )
    allowed = {"auto": [*result, *stage.reduced], "result": result, "reduction": list(stage.reduced)}[choice]
    index = min(allowed or (*result, *stage.reduced), key=cost, default=None)
    if index and any(dims[name].upto == index for name in stage.target.dims):
        return stage.target.dims[-1]  # The rows of a triangle differ in length, so they cannot share a vector.
    return index


def rank_index(nest: Nest, stage: Selection, isa: Isa, choice: Lanes = "auto") -> str:
    """With a result in each lane, every rank takes registers of its own."""
    rank, dims = stage.rank, nest.symbols.dims
    if rank.rank and (dims[rank.rank].size or 1) > isa.registers // 2:
        return rank.index
    as_maximum = Loops(replace(stage.target, dims=stage.indices[:-1]), TOTAL, Reduce("max", rank.index, *stage.terms))
    return vector_index(nest, as_maximum, isa, choice) or rank.index


def _is_unless(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op == UNLESS


@functools.lru_cache(maxsize=4096)
def narrow_rows(nest: Nest, stage: Loops, isa: Isa) -> tuple[str, str | None] | None:
    """The ragged index and the narrow one, if any, whose elements lie side by side in every tensor that has both."""
    dims, reduction = nest.symbols.dims, stage.reduction
    wide = [name for name in stage.target.dims if dims[name].size != 1]
    minor = wide[-1] if wide and (dims[wide[-1]].size or isa.lanes) <= isa.lanes // 2 else None
    index = reduction.index if reduction else next(iter(wide[-2:-1] if minor else wide[-1:]), None)
    if not index or not dims[index].ragged or dims[index].counts_blocks or any(dims[name].upto for name in wide):
        return None
    if isinstance(reduction, Scan) or (reduction and reduction.condition) or stage.target.is_integer:
        return None
    term, accesses = (reduction.term, []) if reduction else (stage.value, [read_of(stage.target)])

    def fits(minor: str | None) -> bool:
        own = {index, minor or index}
        return not own & _bare_indices(term) and all(_fits(nest, each, index, minor) for each in accesses + reads(term))

    if minor and fits(minor):
        return index, minor
    return (index, None) if vector_index(nest, stage, isa) == index and fits(None) else None


def _fits(nest: Nest, read: Read, index: str, minor: str | None) -> bool:
    used = [name for name in (minor, index) if name in free_indices(read)]
    if nest.symbols.unproven(read) or (used and nest.step(read, str(used[0])) != "contiguous"):
        return False
    return len(used) < 2 or stride_of(nest, read, index) == nest.symbols.dims[str(minor)].size


def _bare_indices(term: Expr) -> set[str]:
    """Those that are used as numbers, and not only in subscripts. A reduction within the term counts as using all."""
    if isinstance(term, Index) or _is_unless(term):
        return set(free_indices(term))
    return set() if isinstance(term, Read) else {name for child in children(term) for name in _bare_indices(child)}
