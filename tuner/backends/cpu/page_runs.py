"""A loop down the rows of a paged tensor, cut where its pages end, so that it reads the table once for each page."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import Span, Value
from tuner.backends.cpu.llvm import least
from tuner.backends.cpu.lookahead import later_scope
from tuner.backends.cpu.scope import PageRun, Scope
from tuner.lowering.algebra import coefficient, reads
from tuner.lowering.definitions import Symbols
from tuner.ops.ir import Expr, Read, free_indices

_SMALLEST_PAGE = 8
"""Starting a run costs as much as a few rows' lookups."""


@contextmanager
def steps_by_page(
    scope: Scope, term: Expr, index: str, span: Span, lookahead: int
) -> Iterator[tuple[Value, PageRun | None]]:
    """Each step of the span, and its run if the term reads through a table of pages.

    A run also ends with the page of the rows that are fetched ahead.
    """
    code, found = scope.code, _paging(scope.segment.symbols, term, index)
    if not found or scope.vector in free_indices(found[0]):
        with code.loop(*span) as step:
            yield step, None
        return
    (table, position, size), start = found, code.variable(span[0])
    with code.repeat(start, span[1]):
        first = start.get()
        here = scope.first_lane().at({index: first})
        later, place = later_scope(here, [table], index, lookahead), here.integer(position)
        assert later
        ahead = code.let(later.indices[index] - first), code.let(later.read(table))
        run = PageRun(table, code.let(here.read(table)), *ahead)
        rows = least(size - place % size, size - (place + lookahead) % size)
        start.set(least(first + rows, span[1]))
        with code.loop(first, start.get()) as step:
            yield step, run


def _paging(symbols: Symbols, term: Expr, index: str) -> tuple[Read, Expr, int] | None:
    """The term's one gather along the index, the position that it looks up, and the size of a page."""
    gathers = {gather for read in reads(term) for gather in reads(*read.subscripts) if index in free_indices(gather)}
    if len(gathers) != 1:
        return None
    (table,) = gathers
    position, pages = symbols.page_reader(table), symbols.tensors[table.tensor].pages
    if position is None or not pages or pages[1] < _SMALLEST_PAGE or coefficient(position, index) != 1:
        return None
    # Rows that go through the loop together must have the same pages.
    shared = free_indices(position) <= {index, symbols.dims[index].within}
    return (table, position, pages[1]) if shared else None
