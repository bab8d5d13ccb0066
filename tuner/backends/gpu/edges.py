"""Which steps of a reduction a block must take."""

from __future__ import annotations

from typing import Generic, NamedTuple

from tuner.backends.codegen.dialect import V
from tuner.backends.codegen.terms import Terms
from tuner.ops.ir import Expr


class Edges(NamedTuple, Generic[V]):
    """The values of a `Band`. They may be out of order."""

    start: V
    core_start: V
    core_stop: V
    stop: V


def edges_of(
    terms: Terms[V], condition: Expr | None, step: str, offered: tuple[V | int, V | int], row: str | None, rows: int
) -> Edges[V]:
    """The band for `rows` rows from where the terms stand, kept within the steps on offer."""
    code, dialect = terms.segment.code, terms.segment.dialect
    start, stop = (code.let(dialect.position(end, "int32")) for end in offered)
    if condition is None:
        return Edges(start, start, stop, stop)
    span: tuple[V | int, V | int] = (0, 1)
    if row:
        first = dialect.position(terms.indices[row], "int32")
        span = first, dialect.least(first + rows, terms.segment.extent(row))
    band, scope = terms.band(condition, step, (start, stop), row, span)
    edges = [scope.integer(edge) for edge in (band.start, band.core_start, band.core_stop, band.stop)]
    inside = (dialect.least(dialect.greatest(edge, start.cast(edge.kind)), stop.cast(edge.kind)) for edge in edges)
    return Edges(*(code.let(edge.cast("int32")) for edge in inside))
