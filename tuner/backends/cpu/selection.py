"""Ranks: the places of the largest terms, in one pass over them.

A float becomes an integer key of the same order, with NaN the largest. A term goes before only those that it exceeds,
so of equals the first stays first. A place of -1 marks an empty rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import BYTES, Int, Span, Value, compare, select, value_of
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.llvm import Code, greatest, least
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import RankLoop
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.steps import steps_of

_IN_REGISTERS = 32
"""More ranks than this are kept in scratch."""


def emit_selection(scope: Scope, node: RankLoop, allocator: ScratchAllocator) -> None:
    selector = _Selector(scope, node)
    if not node.along:
        selector.by_lane()
    elif selector.count == 1:
        selector.largest(node.along)
    else:
        selector.sorted_list(node.along, allocator)


class _Selector:
    def __init__(self, scope: Scope, node: RankLoop) -> None:
        self.scope, self.code, self.target, self.rank = scope, scope.code, node.stage.target, node.stage.rank
        self.count = (self.rank.rank and scope.segment.symbols.dims[self.rank.rank].size) or 1
        self.kind = "int64" if scope.is_integer(self.rank.term) else "int32"

    def by_lane(self) -> None:
        """Each lane is a result of its own, with a register for each rank."""
        scope, lanes = self.scope, self.scope.lanes
        ranks = [_Entries(self.code, self.kind, lanes) for _ in range(self.count)]
        with self.code.loop(*self._steps()) as step:
            inner = scope.at({self.rank.index: step})
            inner.prefetch_streams(self.rank.index, self.rank.term)
            key, allowed = self._keys(inner)
            new = carried = key, step.cast("int32").spread(lanes)
            for entries in ranks:
                old = entries.get()
                wins = _beats(key, *old) if allowed is None else _beats(key, *old) & allowed
                entries.set(_either(self.code, wins, carried, old))
                carried = _either(self.code, wins, old, new)
        for number, entries in enumerate(ranks):
            self._at_rank(number).write(self.target, entries.get()[1])

    def largest(self, lanes: int) -> None:
        """Each lane finds its own, and then the first of the best is taken."""
        code, best = self.code, _Entries(self.code, self.kind, lanes)
        with self._vectors(lanes) as (first, key, allowed):
            old = best.get()
            best.set(_either(code, _beats(key, *old) & allowed, (key, llvm.ramp(lanes) + first.cast("int32")), old))
        keys, places = best.get()
        tied = compare("==", keys, vector_math.fold_lanes(code, keys, greatest))
        as_unsigned = code.let(select(tied, places, -1))  # so that -1 is the last
        place = vector_math.fold_lanes(code, as_unsigned, lambda a, b: llvm.intrinsic("umin", a, b))
        self._at_rank(0).write(self.target, place)

    def sorted_list(self, lanes: int, allocator: ScratchAllocator) -> None:
        """A vector of terms is tested against the last rank at once. Few pass, and those are put in one by one."""
        code, kind = self.code, self.kind
        ranks = _RanksInRegisters(code, kind, self.count) if self.count <= _IN_REGISTERS else None
        kept = ranks or _RanksInScratch(code, kind, self.count, lanes, allocator)
        staging = code.pin(allocator.take(2 * lanes).as_kind(kind))
        with self._vectors(lanes) as (first, key, allowed):
            passes = _beats(key, *kept.last()) & allowed
            with code.when(llvm.any_lane(passes)):
                code.store(staging, key)
                bits = select(passes, value_of(1, "int32", lanes) << llvm.ramp(lanes), 0)
                waiting = code.variable(llvm.call("vector.reduce.or", "int32", 1, bits))
                with code.as_long_as(waiting.peek() > 0):
                    left = waiting.get()
                    lane = code.let(llvm.call("cttz", "int32", 1, left, value_of(1, "bool")))
                    kept.insert(code.load(staging + lane.cast("int64")), code.let(first.cast("int32") + lane))
                    waiting.set(left & (left - 1))
        assert self.rank.rank
        kept.each_vector(
            lambda first, places: self.scope.across(str(self.rank.rank), first, places.lanes, self.count - first).write(
                self.target, places
            )
        )

    def _at_rank(self, number: int) -> Scope:
        return self.scope.at({self.rank.rank: number}) if self.rank.rank else self.scope

    def _steps(self) -> Span:
        scope, rows = self.scope, tuple[Int, Int]((0, 1))
        if scope.vector:
            first = scope.indices[scope.vector]
            rows = first, first + (scope.lanes if scope.count is None else scope.count)
        steps = steps_of(scope, self.rank.condition, self.rank.index, scope.span(self.rank.index), scope.vector, rows)
        return steps.start, steps.stop

    @contextmanager
    def _vectors(self, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
        """A loop along the rank's index, with each vector's first place, its keys, and the lanes that count."""
        start, stop = self._steps()
        with self.code.loop(start, stop, lanes) as first:
            inner = self.scope.across(self.rank.index, first, lanes, stop - first)
            inner.prefetch_streams(self.rank.index, self.rank.term)
            (key, allowed), real = self._keys(inner), llvm.first_lanes(least(stop - first, lanes), lanes)
            yield first, key, real if allowed is None else real & allowed

    def _keys(self, scope: Scope) -> tuple[Value, Value | None]:
        if self.kind == "int64":
            key = scope.integer(self.rank.term)
        else:
            bits = scope.number(self.rank.term).bits_as("int32")
            size = self.code.let(bits & 0x7FFFFFFF)
            key = select(size > 0x7F800000, 0x7FFFFFFF, select(bits < 0, 0 - size, size))
        return self.code.let(key.spread(scope.lanes)), scope.holds(self.rank.condition)


Pair = tuple[Value, Value]
"""Keys, and their places."""


def _lowest(kind: str) -> Value:
    return value_of(-(1 << 8 * BYTES[kind] - 1), kind)


def _beats(key: Value, old_key: Value, old_place: Value) -> Value:
    """No float has the lowest key, but an integer may."""
    return key > old_key if key.kind == "int32" else (key > old_key) | (old_place < 0)


def _either(code: Code, test: Value, chosen: Pair, other: Pair) -> Pair:
    return code.let(select(test, chosen[0], other[0])), code.let(select(test, chosen[1], other[1]))


def _inserted(code: Code, new: Pair, own: Pair, before: Pair, has_before: Value | None = None) -> Pair:
    """Some ranks once the new entry is in. `before` has the rank before each."""
    pushed = _beats(new[0], *before) if has_before is None else _beats(new[0], *before) & has_before
    return _either(code, _beats(new[0], *own), _either(code, pushed, before, new), own)


class _Entries:
    def __init__(self, code: Code, kind: str, lanes: int) -> None:
        self._keys, self._places = code.variable(_lowest(kind), lanes), code.variable(value_of(-1, "int32"), lanes)

    def get(self) -> Pair:
        return self._keys.get(), self._places.get()

    def set(self, pair: Pair) -> None:
        self._keys.set(pair[0])
        self._places.set(pair[1])


class _RanksInRegisters:
    def __init__(self, code: Code, kind: str, count: int) -> None:
        self._code, self._count, self._lanes = code, count, 1 << (count - 1).bit_length()
        self._entries = _Entries(code, kind, self._lanes)

    def last(self) -> Pair:
        keys, places = self._entries.get()
        return keys.pick([self._count - 1]), places.pick([self._count - 1])

    def insert(self, key: Value, place: Value) -> None:
        own, order = self._entries.get(), [0, *range(self._lanes - 1)]
        before = self._code.let(own[0].pick(order)), self._code.let(own[1].pick(order))
        self._entries.set(_inserted(self._code, (key, place), own, before, llvm.ramp(self._lanes) > 0))

    def each_vector(self, use: Callable[[Int, Value], None]) -> None:
        use(0, self._entries.get()[1])


class _RanksInScratch:
    """Before the first rank stands one that nothing exceeds."""

    def __init__(self, code: Code, kind: str, count: int, lanes: int, allocator: ScratchAllocator) -> None:
        self._code, self._count, self._lanes = code, count, lanes
        self._keys, self._places = (
            code.pin(allocator.take((count + 2 * lanes) * BYTES[each] // 4).as_kind(each) + lanes)
            for each in (kind, "int32")
        )
        self._store(-1, (value_of((1 << 8 * BYTES[kind] - 1) - 1, kind), value_of(0, "int32")))
        with code.loop(0, count, lanes) as first:
            self._store(first, (_lowest(kind).spread(lanes), value_of(-1, "int32", lanes)))

    def _load(self, first: Int, lanes: int) -> Pair:
        return self._code.load(self._keys + first, lanes), self._code.load(self._places + first, lanes)

    def _store(self, first: Int, pair: Pair) -> None:
        self._code.store(self._keys + first, pair[0])
        self._code.store(self._places + first, pair[1])

    def last(self) -> Pair:
        return self._load(self._count - 1, 1)

    def insert(self, key: Value, place: Value) -> None:
        """From the last vector back, until one is left as it was."""
        code, lanes = self._code, self._lanes
        position = code.variable((self._count - 1) // lanes * lanes)
        with code.as_long_as(position.peek() >= 0):
            first = position.get()
            own, before = self._load(first, lanes), self._load(first - 1, lanes)
            goes_on = _beats(key, *self._load(first - 1, 1))
            position.set(select(goes_on, first - lanes, -1))
            self._store(first, _inserted(code, (key, place), own, before))

    def each_vector(self, use: Callable[[Int, Value], None]) -> None:
        with self._code.loop(0, self._count, self._lanes) as first:
            use(first, self._code.load(self._places + first, self._lanes))
