"""A condition's band, as the bounds of loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.backends.codegen.tir import Int, Span, Value, divide_up, select
from tuner.backends.cpu.llvm import Code, greatest, least
from tuner.backends.cpu.scope import Scope
from tuner.ops.ir import Expr


@dataclass(frozen=True)
class Steps:
    """The part of a reduction that a block of rows needs. In the core, the condition holds for all of them."""

    start: Int
    core_start: Int
    core_stop: Int
    stop: Int

    @contextmanager
    def edges(self, code: Code) -> Iterator[Value]:
        """One loop over the steps on both sides of the core."""
        with code.loop(self.start, self.stop - (self.core_stop - self.core_start)) as step:
            yield code.let(select(step < self.core_start, step, step + (self.core_stop - self.core_start)))

    def in_words(self, code: Code, origin: Int, depth: int) -> Steps:
        """Counted from the origin in words of `depth` steps. A word that is partly outside the core is an edge."""
        start, stop = code.let((self.start - origin) // depth), code.let(divide_up(self.stop - origin, depth))
        core_start = code.let(divide_up(self.core_start - origin, depth))
        return Steps(start, core_start, code.let(greatest(core_start, (self.core_stop - origin) // depth)), stop)


def steps_of(
    scope: Scope, condition: Expr | None, step: str, offered: Span, row: str | None, rows: Span = (0, 1)
) -> Steps:
    """Of the steps on offer, those that the condition leaves to these rows. The four bounds are in order."""
    start, stop = offered
    if condition is None:
        return Steps(start, start, stop, stop)
    code = scope.code
    band, inner = scope.first_lane().band(condition, step, offered, row, rows)
    start = code.let(least(inner.integer(band.start), stop))
    stop = code.let(greatest(inner.integer(band.stop), start))
    core_start = code.let(least(inner.integer(band.core_start), stop))
    return Steps(start, core_start, code.let(greatest(least(inner.integer(band.core_stop), stop), core_start)), stop)
