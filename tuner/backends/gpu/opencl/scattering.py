"""Scatters, with no atomics. An entry is a segment, and a value for each of the scatter's indices but its lanes.

The entries are sorted by their places in the target, and one thread then has all the terms of an element, in order. So
every run gives the same bits, and the time does not depend on the target's size.

places    a thread for each entry finds its place, and a block sorts its own entries
merge     pairs of sorted runs become one, in a launch for each doubling
scatter   for each entry that is the first with its place, and each vector of lanes:
              target[place] = the sum of those entries' terms     # a write in place takes the last one's
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tuner.backends.codegen.tir import Int, Value, compare, position
from tuner.backends.gpu.nodes import SortedScatter
from tuner.backends.gpu.opencl import integers
from tuner.backends.gpu.opencl.builder import Array, Code, choose, from_words, greatest, least, to_words
from tuner.backends.gpu.opencl.nodes import Plan
from tuner.backends.gpu.opencl.prelude import last_at_most
from tuner.backends.gpu.opencl.scope import Scope
from tuner.backends.gpu.opencl.segment import Segment
from tuner.ops.ir import SEGMENT

MERGED_A_THREAD = 16
"""It divides every block's threads, so that no thread's share spans two runs."""
_DROPPED = -1
"""The place of an entry that falls outside the target."""


class _Entries:
    """Two int64 each: the place, and the origin, which has the segment above the entry's number within it."""

    def __init__(self, code: Code, node: SortedScatter, role: str = "entries") -> None:
        self.count = code.scalar("count", node.stage.target.name)
        self._memory: Array = code.memory(role, node.stage.target.name, "int64")

    def place(self, at: Value) -> Value:
        """Past either end it is that end's, so that no test needs a branch."""
        return self._memory[greatest(least(at, self.count - 1), 0) * 2]

    def origin(self, at: Value) -> Value:
        return self._memory[at * 2 + 1]

    def put(self, at: Value, place: Value, origin: Value) -> None:
        self._memory[at * 2], self._memory[at * 2 + 1] = place, origin


def emit_places(code: Code, plan: Plan, node: SortedScatter) -> None:
    entries, first = _Entries(code, node), code.let(code.block * code.threads, "first")
    number = code.let(first + code.thread, "number")
    place, origin = code.registers("place", 1, "int64", _DROPPED), code.registers("origin", 1, "int64", 0)
    with code.when(number < entries.count):
        wide = number.cast("int64")
        owner = last_at_most(code, lambda at: Segment(code, plan, at).before(node.entry_indices), wide)
        segment = Segment(code, plan, owner)
        own = code.let(wide - segment.before(node.entry_indices), "own")
        # Offsets that nobody has checked may leave an entry in no segment.
        with code.when((own >= 0) & (own < segment.product([segment.extent(index) for index in node.entry_indices]))):
            origin[0] = from_words([own.cast("uint32"), owner.cast("uint32")], "int64")
            scope = _scope_of(segment, node, own.cast("int32"), dict.fromkeys(node.lanes, 0))
            with _if_inside(scope, node):
                place[0] = scope.element(node.stage.element)[1]

    code.shared[code.thread * 2], code.shared[code.thread * 2 + 1] = to_words(place[0])
    code.barrier()
    with code.when(number < entries.count):
        earlier = code.registers("earlier", 1, "int32", 0)
        with code.loop(0, least(entries.count - first, code.threads)) as other:
            theirs = code.let(from_words([code.shared[other * 2], code.shared[other * 2 + 1]], "int64"))
            tied = compare("==", theirs, place[0]) & (other < code.thread)
            earlier[0] = earlier[0] + ((theirs < place[0]) | tied).cast("int32")
        entries.put(first + earlier[0], place[0], origin[0])


def emit_merge(code: Code, node: SortedScatter) -> None:
    """A thread finds where its share of the merged run starts in each of the two, by bisection, and merges that."""
    entries, merged, run = _Entries(code, node), _Entries(code, node, "merged"), code.scalar("run")
    first = code.let((code.block * code.threads + code.thread) * MERGED_A_THREAD, "first")
    with code.when(first < entries.count):
        start = code.let(first - first % (run * 2), "start")
        middle = code.let(least(start + run, entries.count), "middle")
        stop = code.let(least(middle + run, entries.count), "stop")
        # While `at` is being filled, the right run's cursor is at `middle + at - left`.
        left = code.registers("left", 1, "int32", greatest(middle + first - stop, start))
        high = code.registers("high", 1, "int32", least(first, middle))
        with code.as_long_as(left[0] < high[0]):
            guess = code.let((left[0] + high[0]) >> 1, "guess")
            taken = code.let(entries.place(guess) <= entries.place(middle + first - guess - 1), "taken")
            left[0], high[0] = choose(taken, guess + 1, left[0]), choose(taken, high[0], guess)
        with code.loop(first, least(first + MERGED_A_THREAD, stop)) as at:
            right = code.let(middle + at - left[0], "right")
            in_order = entries.place(left[0]) <= entries.place(right)
            takes_left = code.let((right >= stop) | ((left[0] < middle) & in_order))
            source = code.let(choose(takes_left, left[0], right), "source")
            merged.put(at, entries.place(source), entries.origin(source))
            left[0] = left[0] + takes_left.cast("int32")


def emit_scatter(code: Code, plan: Plan, node: SortedScatter) -> None:
    entries, stage, batch = _Entries(code, node), node.stage, Segment(code, plan, None)
    item, lanes = code.block.cast("int64") * code.threads + code.thread.cast("int64"), {}
    for index, width in reversed(node.lane_widths):
        item, count = code.let(item, "item"), position(batch.extent(index) // width, "int64")
        lanes[index], item = code.let((item % count).cast("int32") * width, "lane"), item // count
    at = code.let(least(item, entries.count.cast("int64")).cast("int32"), "at")
    place = code.let(entries.place(at), "place")

    def scope_of(entry: Value) -> Scope:
        own, owner = (code.let(word.cast("int32")) for word in to_words(code.let(entries.origin(entry))))
        return _scope_of(Segment(code, plan, owner), node, own, lanes)

    end, neighbour = (0, at - 1) if stage.scatter.adds else (entries.count - 1, at + 1)
    leads = compare("==", at, end) | compare("!=", entries.place(neighbour), place)
    with code.when((at < entries.count) & compare("!=", place, _DROPPED) & leads):
        scope = scope_of(at)
        if stage.scatter.adds:
            totals = code.registers("totals", node.width, "int64" if stage.target.is_integer else "float32", 0)
            cursor = code.registers("cursor", 1, "int32", at)
            with code.as_long_as((cursor[0] < entries.count) & compare("==", entries.place(cursor[0]), place)):
                for lane, term in enumerate(_terms(scope_of(cursor[0]), node)):
                    totals[lane] = _plus(totals[lane], term)
                cursor[0] = cursor[0] + 1
            values = [totals[lane] for lane in range(node.width)]
        else:
            values = _terms(scope, node)
        with _if_inside(scope, node):  # Again, since the indices are the caller's memory, and have been read anew.
            scope.write(stage.element, node.vector, values)


def _plus(total: Value, term: Value) -> Value:
    return integers.wrapping(Value.__add__, total, term.cast("int64")) if total.kind == "int64" else total + term


def _terms(scope: Scope, node: SortedScatter) -> list[Value]:
    loaded = scope.load(node.vector, node.width, node.stage.value) if node.vector else {}
    return [lane.stored(node.stage.target, node.stage.value) for lane in scope.lanes(node.vector, node.width, loaded)]


def _scope_of(segment: Segment, node: SortedScatter, own: Value, lanes: Mapping[str, Int]) -> Scope:
    """At the entry that has this number within the segment."""
    code, indices = segment.code, {SEGMENT: segment.index, **lanes}
    for index in reversed(node.entry_indices[1:]):
        own, extent = code.let(own), segment.extent(index)
        indices[index], own = own % extent, own // extent
    if node.entry_indices:
        indices[node.entry_indices[0]] = own
    segment.locate(sorted({node.stage.target.name, *(read.tensor for read in node.stage.reads)}))
    return Scope(code, segment, {}).at(indices)


@contextmanager
def _if_inside(scope: Scope, node: SortedScatter) -> Iterator[None]:
    with scope.code.when(scope.holds(scope.segment.storage.bounds(node.stage.element))):
        yield
