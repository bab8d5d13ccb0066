"""Scans: a reduction under a moving window, in one pass or, if the window is closed, two."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tuner.backends.codegen.tir import BYTES, Int, Value, compare, select, value_of
from tuner.backends.cpu.llvm import greatest, least
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.reductions import BLOCK, MERGES, Total, finished, weight_of
from tuner.backends.cpu.scope import Scope
from tuner.lowering.stages import Scan

Body = Callable[[list[Scope]], None]


def emit_scan(scopes: list[Scope], scan: Scan, allocator: ScratchAllocator, body: Body) -> None:
    """The body gets each row's scopes, with their totals."""
    emitter = _ScanEmitter(scopes, scan, body)
    if scan.window.width:
        emitter.closed(scan.window.width, allocator)
    else:
        emitter.open()


class _Running:
    """The totals of neighbouring vectors, over terms that are taken one after another from a start."""

    def __init__(self, scopes: list[Scope], scan: Scan, weight: Value | float, start: Int, direction: int) -> None:
        self.scopes, self.code, self.scan, self.start, self.direction = scopes, scopes[0].code, scan, start, direction
        self.totals = [Total(scope, replace(scan, condition=None), scope.lanes, weight) for scope in scopes]
        self.count = self.code.variable(0)

    def take_one(self) -> None:
        """Ending a block is left to the caller."""
        taken = self.count.get()
        step = self.code.let(self.start + taken * self.direction)
        for scope, total in zip(self.scopes, self.totals, strict=True):
            here = scope.at({self.scan.index: step})
            if self.direction > 0:
                here.prefetch_streams(self.scan.index, self.scan.term)
            total.add(here)
        self.count.set(taken + 1)

    def take_until(self, count: Int) -> None:
        with self.code.repeat(self.count, self.code.let(count)):
            taken = self.count.get()
            self.take_one()
            if self.scan.op in ("sum", "mean"):
                with self.code.when(compare("==", taken & (BLOCK - 1), BLOCK - 1)):
                    for total in self.totals:
                        total.end_block()

    def values(self) -> list[Value]:
        if self.scan.op in ("sum", "mean"):
            return [total.value.get() + total.part.get() for total in self.totals]
        return [total.part.get() for total in self.totals]


class _ScanEmitter:
    def __init__(self, scopes: list[Scope], scan: Scan, body: Body) -> None:
        self.scopes, self.scan, self.body, self.code, self.window = scopes, scan, body, scopes[0].code, scan.window
        scope = scopes[0].first_lane()
        self.length, self.rows = scope.extent(scan.index), scope.span(self.window.row)
        self.first, self.last = (scope.integer(edge) if edge else 0 for edge in (self.window.first, self.window.last))
        self.weight = weight_of(scope, scan)

    def open(self) -> None:
        """A window that is open to the left grows from the first row on, and one open to the right from the last."""
        forward = self.window.last is not None
        running = self._running(0, 1) if forward else self._running(self.length - 1, -1)
        code, position = self.code, self.code.variable(self.rows[0])

        def row_at(turn: Value) -> Value:
            return turn if forward else code.let(self.rows[1] - 1 - turn)

        with code.repeat(position, self.rows[1]):
            turn = position.get()
            wanted = code.let(turn + self.last + 1 if forward else self.length - row_at(turn) - self.first)
            count = self._inside(wanted)
            running.take_until(count)
            self._finish(row_at(turn), running.values(), count)
            # Until the block or the terms end, each row takes exactly one more, and needs no test.
            run = least(least(self.rows[1] - 1 - turn, self.length - count), BLOCK - 1 - (count & (BLOCK - 1)))
            position.set(turn + 1 + select(wanted < 0, 0, run))
            with code.loop(turn + 1, position.get()) as later:
                running.take_one()
                self._finish(row_at(later), running.values(), code.let(greatest(running.count.get(), 1)))

    def closed(self, width: int, allocator: ScratchAllocator) -> None:
        """The windows of `width` rows in a row all meet one step (van Herk, 1992; Gil and Werman, 1993).

        before[n] = the total of the n steps before it
        for row: total = before[as many as it takes] and the running total of the steps from there on
        """
        code, merge, lanes = self.code, MERGES[self.scan.op][1], [scope.lanes for scope in self.scopes]
        kind = value_of(MERGES[self.scan.op][0]).kind
        before = [allocator.take(width * each * BYTES[kind] // 4).as_kind(kind) for each in lanes]
        with code.loop(*self.rows, width) as first:
            middle = self._inside(first + self.last)
            running = self._running(middle - 1, -1)
            with code.loop(0, middle - self._inside(first + self.first) + 1) as count:
                running.take_until(count)
                for pointer, each, value in zip(before, lanes, running.values(), strict=True):
                    code.store(pointer + count * each, value)
            running = self._running(middle, 1)
            with code.loop(first, least(first + width, self.rows[1])) as row:
                start, stop = self._inside(row + self.first), self._inside(row + self.last + 1)
                running.take_until(stop - middle)
                earlier = [
                    code.load(at + (middle - start) * each, each) for at, each in zip(before, lanes, strict=True)
                ]
                values = [merge(a, code.let(b)) for a, b in zip(earlier, running.values(), strict=True)]
                self._finish(row, values, stop - start)

    def _running(self, start: Int, direction: int) -> _Running:
        return _Running(self.scopes, self.scan, self.weight, start, direction)

    def _inside(self, step: Value) -> Value:
        return self.code.let(least(greatest(step, 0), self.length))

    def _finish(self, row: Value, values: list[Value], count: Value) -> None:
        totals = (finished(self.scan.op, self.code.let(value), count, self.weight) for value in values)
        self.body(
            [scope.at({self.window.row: row}).with_total(t) for scope, t in zip(self.scopes, totals, strict=True)]
        )
