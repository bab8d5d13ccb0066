"""Scatters, with no atomics. An entry is a segment, and a value for each of the scatter's indices but its lanes.

The entries are sorted by their places in the target, and one row of a tile then has all the terms of an element, in
order. So every run gives the same bits, and the time does not depend on the target's size.

places    a block finds the places of its entries, and sorts those
merge     pairs of sorted runs become one, in a launch for each doubling
scatter   for each entry that is the first with its place, and each block of lanes:
              target[place] = the sum of those entries' terms     # a write in place takes the last one's
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tuner.backends.gpu.cuda.builder import Code
from tuner.backends.gpu.cuda.nodes import Plan
from tuner.backends.gpu.cuda.prelude import before_each
from tuner.backends.gpu.cuda.scope import Scope, Segment
from tuner.backends.gpu.cuda.values import Int, Value, arange, compare, constant, greatest, least, position, select
from tuner.backends.gpu.nodes import SortedScatter
from tuner.ops.ir import SEGMENT

_DROPPED, _PAST_THE_END = -1, 2**63 - 1
"""The places of an entry that falls outside the target, and of a lane that has no entry."""


class _Entries:
    """Two int64 each: the place, and the origin, which has the segment above the entry's number within it."""

    def __init__(self, code: Code, node: SortedScatter, role: str = "entries") -> None:
        self.count = code.scalar("count", node.stage.target.name)
        self._memory = code.memory(role, node.stage.target.name, "int64")

    def place(self, at: Value) -> Value:
        """Past either end it is that end's."""
        return self._memory.load(greatest(least(at, self.count - 1), 0) * 2)

    def origin(self, at: Value) -> Value:
        return self._memory.load(least(at, self.count - 1) * 2 + 1)

    def put(self, at: Value, place: Value, origin: Value, mask: Value) -> None:
        self._memory.store(place, at * 2, mask=mask)
        self._memory.store(origin, at * 2 + 1, mask=mask)


def emit_places(code: Code, plan: Plan, node: SortedScatter, size: int) -> None:
    entries, first = _Entries(code, node), code.let(code.block * size, "first")
    numbers = code.let(first + arange(size), "numbers")
    owners, span = code.variable("owners", position(0), (size,)), code.variable("span", code.scalar("segments"))
    with code.as_long_as(span > 1):
        middle = code.let(owners + (span >> 1), "middle")
        code.assign(owners, select(Segment(code, plan, middle).before(node.entry_indices) <= numbers, middle, owners))
        code.assign(span, span - (span >> 1))
    segment = Segment(code, plan, owners)
    own, exists = code.let(numbers - segment.before(node.entry_indices), "own"), code.let(numbers < entries.count)
    # Offsets that nobody has checked may leave an entry in no segment.
    is_owned = code.let(exists & (own >= 0) & (own < segment.product([*map(segment.extent, node.entry_indices)])))
    scope = _scope_of(segment, node, own.cast("int32"), is_owned).at(dict.fromkeys(node.lanes, 0))
    place = functools.reduce(Value.__add__, scope.offsets(node.stage.element))
    places = code.let(select(exists, select(scope.mask(node.stage.element), place, _DROPPED), _PAST_THE_END), "places")
    origins = select(is_owned, owners.cast("int64") << 32 | own, 0)
    entries.put(code.let(first + before_each(places, numbers, places, numbers)), places, origins, exists)


def emit_merge(code: Code, node: SortedScatter, size: int) -> None:
    """An entry's place in the merged run is its place in its own, plus the other run's entries that come before it."""
    entries, merged, run = _Entries(code, node), _Entries(code, node, "merged"), code.scalar("run")
    at = code.let(code.block * size + arange(size), "at")
    start, place = code.let(at - at % (run * 2), "start"), entries.place(at)
    is_left = code.let(at - start < run, "is_left")
    other = code.let(select(is_left, start + run, start), "other")
    length = code.let(least(entries.count - other, run), "length")
    earlier, step = code.variable("earlier", position(0), (size,)), code.variable("step", run)
    with code.as_long_as(step > 0):
        guess = code.let(earlier + step, "guess")
        theirs = entries.place(other + guess - 1)
        comes_first = (guess <= length) & ((theirs < place) | (compare("==", theirs, place) & ~is_left))
        code.assign(earlier, select(comes_first, guess, earlier))
        code.assign(step, step >> 1)
    merged.put(code.let(select(is_left, at, at - run) + earlier), place, entries.origin(at), at < entries.count)


def emit_scatter(code: Code, plan: Plan, node: SortedScatter, size: int) -> None:
    entries, stage, batch = _Entries(code, node), node.stage, Segment(code, plan, None)
    item, lanes = code.block.cast("int64") * size + arange(size).along(0, 2), dict[str, Int]()
    for (index, width), count in zip(node.lane_widths[::-1], batch.pieces(node.lane_widths)[::-1], strict=True):
        item = code.let(item, "item")
        lanes[index], item = code.let((item % count).cast("int32") * width, "lane"), item // count
    at = code.let(least(item, entries.count).cast("int32"), "at")
    place = entries.place(at)
    end, neighbour = (position(0), at - 1) if stage.scatter.adds else (entries.count - 1, at + 1)
    leads = compare("==", at, end) | compare("!=", entries.place(neighbour), place)
    leads = code.let((at < entries.count) & compare("!=", place, _DROPPED) & leads, "leads")

    def scope_of(entry: Value, guard: Value) -> Scope:
        origin = entries.origin(entry)
        segment = Segment(code, plan, code.let((origin >> 32).cast("int32"), "owner"))
        return _with_lanes(_scope_of(segment, node, origin.cast("int32"), guard), node, lanes)

    scope = scope_of(at, leads)
    if not stage.scatter.adds:
        scope.write(stage.element, scope.stored(stage.target, stage.value))
        return
    totals = code.variable("totals", constant(0, "int64" if stage.target.is_integer else "float32"), (size, node.width))
    cursor, goes_on = code.variable("cursor", at), code.variable("goes_on", leads)
    with code.as_long_as(goes_on.cast("int32").reduced("max") > 0):
        code.assign(totals, totals + select(goes_on, scope_of(cursor, goes_on).stored(stage.target, stage.value), 0))
        code.assign(cursor, least(cursor + 1, entries.count))
        code.assign(goes_on, goes_on & (cursor < entries.count) & compare("==", entries.place(cursor), place))
    scope.write(stage.element, totals)


def _with_lanes(scope: Scope, node: SortedScatter, lanes: Mapping[str, Int]) -> Scope:
    return scope.at(lanes).over(node.vector, node.width, 1) if node.vector else scope


def _scope_of(segment: Segment, node: SortedScatter, own: Value, guard: Value) -> Scope:
    """At the entries that have these numbers within their segments."""
    code, indices = segment.code, {SEGMENT: segment.index}
    for index in reversed(node.entry_indices[1:]):
        own, extent = code.let(own), greatest(position(segment.extent(index)), 1)
        indices[index], own = own % extent, own // extent
    if node.entry_indices:
        indices[node.entry_indices[0]] = own
    segment.locate(sorted({node.stage.target.name, *(read.tensor for read in node.stage.reads)}))
    return Scope(segment, guard=guard).at(indices)
