"""A route's sort: one count of the batch's keys, and a second pass that gives each token and slot its row."""

from __future__ import annotations

from tuner.backends.codegen.tir import Int
from tuner.backends.cpu.llvm import Pointer
from tuner.backends.cpu.scope import Scope
from tuner.lowering.definitions import Route, read_of
from tuner.ops.ir import Read, Tensor


def emit_sort(scope: Scope, route: Route) -> None:
    """The scope's segment is the whole batch."""
    code, count = scope.code, scope.extent(route.group)
    inside = scope.segment.symbols.bounds(Read(route.starts.name, (route.key,)))

    def at(tensor: Tensor, place: Int) -> Pointer:
        return scope.storage[tensor.name].at([place])

    with code.loop(0, count + 1) as key:
        code.store(at(route.starts, key), 0)
    with scope.loops(list(route.rows.dims)) as inner:
        key, row = inner.integer(route.key), code.pin(inner.address(read_of(route.rows)))
        code.store(row, -1)
        with code.when(inner.holds(inside)), code.when(key < count):
            code.store(row, key)
            code.store(at(route.starts, key + 1), code.load(at(route.starts, key + 1)) + 1)
    # For now each key's first row is kept one entry late, where it counts up to the next key's.
    total = code.variable(0)
    with code.loop(1, count + 1) as key:
        rows = code.load(at(route.starts, key))
        code.store(at(route.starts, key), total.get())
        total.set(total.get() + rows)
    with scope.loops(list(route.rows.dims)) as inner:
        row = code.pin(inner.address(read_of(route.rows)))
        key = code.load(row)
        with code.when(key >= 0):
            place = code.load(at(route.starts, key + 1))
            code.store(at(route.starts, key + 1), place + 1)
            code.store(row, place)
            code.store(at(route.tokens, place), inner.indices[route.token])
            if route.slot and route.slots:
                code.store(at(route.slots, place), inner.indices[route.slot])
