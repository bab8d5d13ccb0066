"""The places of a row's k largest terms, in one pass over the row.

each of the team's threads:
    for step in band, team at a time:
        if the term beats the worst in the thread's heap of k, it takes that one's place
the team's first thread:
    offers the others' terms to its own heap
    empties that into the target, from the last rank to the first
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.backends.codegen.tir import Int, Value, compare, position
from tuner.backends.gpu.edges import edges_of
from tuner.backends.gpu.opencl import integers
from tuner.backends.gpu.opencl.builder import Array, both, call, choose, from_words, least, to_words
from tuner.backends.gpu.opencl.nodes import Ranking
from tuner.backends.gpu.opencl.scope import Scope
from tuner.lowering.definitions import read_of
from tuner.ops.ir import Expr

_LARGEST = 2**31 - 1
"""The key of a NaN, and the place of a heap's empty slot, which every term beats for coming earlier."""


class _Candidate(NamedTuple):
    key: Value
    place: Value

    def beats(self, other: _Candidate) -> Value:
        return (self.key > other.key) | (compare("==", self.key, other.key) & (self.place < other.place))


@dataclass(frozen=True)
class _Heap:
    """A binary heap with its worst candidate first. Its words lie `stride` apart, among those of other threads."""

    team: Ranking
    memory: Array
    start: Value
    stride: int

    def _word(self, slot: Int, number: int) -> Value:
        return self.start + position((slot * self.team.slot_words + number) * self.stride, self.start.kind)

    def __getitem__(self, slot: Int) -> _Candidate:
        code = self.memory.code
        place, *key = (self.memory[self._word(slot, number)] for number in range(self.team.slot_words))
        kind = "int64" if self.team.exact else "int32"
        return _Candidate(code.let(from_words(key, kind), "key"), code.let(place.cast("int32"), "place"))

    def __setitem__(self, slot: Int, candidate: _Candidate) -> None:
        for number, word in enumerate([*to_words(candidate.place), *to_words(candidate.key)]):
            self.memory[self._word(slot, number)] = word

    def clear(self) -> None:
        lowest = integers.lowest() if self.team.exact else position(-_LARGEST)
        with self.memory.code.loop(0, self.team.ranks) as slot:
            self[slot] = _Candidate(lowest, position(_LARGEST))

    def offer(self, candidate: _Candidate) -> None:
        with self.memory.code.when(candidate.beats(self[0])):
            self.replace_worst(candidate, self.team.ranks)

    def replace_worst(self, candidate: _Candidate, size: Int) -> None:
        code = self.memory.code
        if self.team.ranks == 1:
            self[0] = candidate
            return
        slot, end = code.registers("slot", 1, "int32", 0), code.registers("end", 1, "int32", size)
        with code.as_long_as(slot[0] * 2 + 1 < end[0]):
            left = code.let(slot[0] * 2 + 1)
            right = code.let(least(left + 1, end[0] - 1))
            child = code.let(choose(self[left].beats(self[right]), right, left), "child")
            worse = self[child]
            with code.when(candidate.beats(worse)):
                self[slot[0]] = worse
                slot[0] = child
            with code.otherwise():
                end[0] = 0
        self[slot[0]] = candidate


def emit_ranking(scope: Scope, team: Ranking, live: Value | None, member: Value, slot: Value) -> None:
    """The scope is at a row. `member` numbers the threads of a team, and `slot` the teams of a block."""
    code, rank, element = scope.code, team.stage.rank, read_of(team.stage.target)

    def at_rank(number: Int) -> Scope:
        return scope.at({rank.rank: number} if rank.rank else {})

    if team.in_shared:
        spacing = code.threads // team.size
        heap = _Heap(team, code.shared, code.let(member * spacing + slot), code.threads)
    else:
        spacing, (_, row) = 1, at_rank(0).element(element)
        start = code.let(row * (team.size * team.slot_words) + member.cast("int64"))
        heap = _Heap(team, code.memory("scratch", team.heaps, "uint32"), start, team.size)

    with code.when(live):
        heap.clear()
        steps = edges_of(scope, rank.condition, rank.index, (0, scope.segment.extent(rank.index)), None, 1)
        with code.loop(code.let(steps.start + member), steps.stop, team.size) as step:
            here = scope.at({rank.index: step})
            with code.when(here.holds(rank.condition)):
                heap.offer(_Candidate(_key(here, rank.term, team.exact), step))
    if team.size > 1:
        code.barrier()
    with code.when(both(live, member < 1 if team.size > 1 else None)):
        if team.size > 1:
            with code.loop(1, team.size) as other, code.loop(0, team.ranks) as at:
                heap.offer(replace(heap, start=heap.start + (other * spacing).cast(heap.start.kind))[at])
        with code.loop(0, team.ranks) as taken:
            last, place = code.let(team.ranks - 1 - taken), heap[0].place
            at_rank(last).write(element, None, [choose(place < _LARGEST, place, -1)])
            heap.replace_worst(heap[last], last)


def _key(scope: Scope, term: Expr, exact: bool) -> Value:
    """An integer that is ordered as the terms are. The two zeros are equal, and so are all NaNs."""
    code = scope.code
    if exact:
        return code.let(scope.integer(term).cast("int64"), "key")
    value = scope.number(term)
    bits = code.let(call("bits_of", "uint32", value).cast("int32"))
    size = bits & _LARGEST
    return code.let(choose(compare("==", value, value), choose(bits < 0, 0 - size, size), _LARGEST), "key")
