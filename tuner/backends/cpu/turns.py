"""A loop along an index in vectors: its whole turns, and its tail."""

from __future__ import annotations

from collections.abc import Callable

from tuner.backends.codegen.tir import Span
from tuner.backends.cpu.nodes import Vectors
from tuner.backends.cpu.scope import Scope


def each_turn(
    scopes: list[Scope], vectors: Vectors, span: Span, body: Callable[[list[Scope]], None], *, banded: bool = False
) -> None:
    """The body gets each scope's vectors in turn. `banded` says that a condition chose the span, so it is no piece."""
    code, (start, stop), index, parts = scopes[0].code, span, vectors.index, vectors.parts
    if vectors.tail != "pad":
        rest = code.let(stop if vectors.tail == "none" else stop - (stop - start) % vectors.lanes)
        with code.loop(start, rest, vectors.lanes) as first:
            firsts = [code.let(first + sum(parts[:n])) for n in range(len(parts))]
            body([scope.across(index, at, lanes) for scope in scopes for at, lanes in zip(firsts, parts, strict=True)])
        start = rest
    if vectors.tail != "none":
        with code.loop(start, stop, vectors.masked) as first:
            count = stop - first if banded else scopes[0].remaining(index, vectors.masked, stop - first)
            body([scope.across(index, first, vectors.masked, count) for scope in scopes])
