"""Fetching the rows that a loop will read later, through any gather that leads to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tuner.backends.codegen import tir
from tuner.backends.codegen.tir import Value, compare
from tuner.backends.cpu.llvm import least
from tuner.backends.cpu.scope import Scope
from tuner.lowering.algebra import coefficient, reads
from tuner.ops.ir import Expr, Read, free_indices


def look_ahead(scope: Scope, term: Expr, index: str, rows: int, level: int) -> None:
    """Fetch what the term will read some rows later. That may be in the next segment: short segments need it most."""
    if not rows or not scope.vector:
        return
    nest = scope.segment.plan.nest
    for read in dict.fromkeys(reads(term)):
        if nest.step(read, scope.vector) != "contiguous" or nest.step(read, index) == "still":
            continue
        gathers = reads(*read.subscripts)
        if not (later := later_scope(scope, gathers, index, rows)):
            continue
        pointer = scope.code.pin(later.address(read))
        for line in range(0, scope.lanes, 64 // tir.BYTES[pointer.kind]):
            scope.code.prefetch(pointer + line, level)
        # No neighbour fetches the line that a gathered row ends in.
        if not all(nest.symbols.page_reader(gather) for gather in gathers):
            with scope.code.when(_may_straddle(scope, read)):
                scope.code.prefetch(pointer + (scope.lanes - 1), level)


def later_scope(scope: Scope, gathers: Sequence[Read], index: str, rows: int) -> Scope | None:
    """The gathers' indices are really read there, so it stays where they are. None if it cannot be kept to that."""
    if run := scope.run:
        ahead = scope.at({index: scope.indices[index] + run.rows_ahead})
        return replace(ahead, run=replace(run, page=run.page_ahead))
    segment, later = scope.segment, scope.indices[index] + rows
    for gather in (gather for gather in gathers if index in free_indices(gather)):
        if (position := segment.symbols.page_reader(gather)) and coefficient(position, index) == 1:
            pages = segment.symbols.tensors[gather.tensor].pages
            end = segment.extent(pages[0] if pages else index)
        elif _follows_rows(scope, gather, index):
            position, end = gather.subscripts[0], segment.rows_left(index)
        else:
            return None
        later = least(later, scope.indices[index] + (end - 1 - scope.first_lane().integer(position)))
    return scope.at({index: scope.code.let(later)})


def _may_straddle(scope: Scope, read: Read) -> Value | bool:
    """Whether the tensor's rows may start inside a cache line."""
    first, row = scope.storage[read.tensor].base, scope.segment.plan.nest.stored_dims(read.tensor)[-1]
    return bool((row.size or 1) * tir.BYTES[first.kind] % 64) or compare("!=", first.address() & 63, 0)


def _follows_rows(scope: Scope, gather: Read, index: str) -> bool:
    """Whether it is a packed input of integers, whose rows the index steps through."""
    nest = scope.segment.plan.nest
    dims, offsets = nest.stored_dims(gather.tensor), nest.symbols.dims[index].offsets
    if not dims or not offsets or dims[0].offsets != offsets or any(dim.ragged for dim in dims[1:]):
        return False
    first, *others = gather.subscripts
    if nest.symbols.unproven(gather) or any(index in free_indices(each) for each in others):
        return False
    return nest.symbols.is_argument(gather.tensor) and coefficient(first, index) == 1
