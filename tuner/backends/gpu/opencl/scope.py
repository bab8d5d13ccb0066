"""Terms for one thread at given indices: how it reads and writes the device's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tuner.backends.codegen.terms import Terms
from tuner.backends.codegen.tir import Int, Value
from tuner.backends.gpu.integers import may_wrap
from tuner.backends.gpu.opencl import integers
from tuner.backends.gpu.opencl.builder import Array, Code, both, choose, from_words, narrow, widen
from tuner.backends.gpu.opencl.segment import Segment
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import TOTAL
from tuner.lowering.tiles import Store
from tuner.ops.ir import Apply, Expr, Read

Words = Mapping[Read, Sequence[Value]]
"""What vector loads gave."""


@dataclass(frozen=True)
class Scope(Terms[Value]):
    code: Code
    segment: Segment
    indices: Mapping[str, Value]
    known: dict[Expr, Value] = field(default_factory=dict)

    def at(self, indices: Mapping[str, Int], total: Value | None = None) -> Self:
        moved = {name: self.code.let(place, "index") for name, place in indices.items()}
        return replace(self, indices={**self.indices, **moved}, known={} if total is None else {TOTAL: total})

    def element(self, read: Read) -> tuple[Array, Value]:
        """Unchecked."""
        return self.segment.element(read.tensor, [self.integer(each) for each in read.subscripts])

    def read(self, read: Read) -> Value:
        memory, place = self.element(read)
        value = memory[place]
        if memory.kind == "uint16":
            value = widen(value.cast("uint32"), self.segment.storage.dtype(read.tensor), 0)
        if self.segment.symbols.tensors[read.tensor].index_into:
            high = choose(self.code.scalar("step", read.tensor) > 1, memory[place + 1], value >> 31)
            value = from_words([value.cast("uint32"), high.cast("uint32")], "int64")
        return self._if_inside(read, value.kind, 1, lambda: [self.code.let(value)])[0]

    def _if_inside(self, read: Read, kind: str, count: int, load: Callable[[], list[Value]]) -> list[Value]:
        """What `load` gives, or zeros with nothing loaded."""
        code, inside = self.code, self.segment.storage.bounds(read)
        if inside is None:
            return load()
        results = code.registers("read", count, kind, 0)
        with code.when(self.test(inside)):
            for number, value in enumerate(load()):
                results[number] = value
        return [code.let(results[number]) for number in range(count)]

    def _combined(self, expr: Apply, x: Value, y: Value) -> Value:
        arithmetic = functools.partial(super()._combined, expr)
        return integers.wrapping(arithmetic, x, y) if may_wrap(expr) else arithmetic(x, y)

    def load(self, index: str, width: int, *terms: Expr) -> Words:
        """Those of the terms' reads that can be vector loads, of `width` lanes from here along the index."""
        return {read: self._words(read, width) for read in self.segment.storage.vector_reads(index, width, *terms)}

    def _words(self, read: Read, width: int) -> list[Value]:
        (memory, place), lanes = self.element(read), self.segment.storage.lanes_a_word(read.tensor)
        count = min(width // lanes, 4)

        def load() -> list[Value]:
            return [word for n in range(0, width, count * lanes) for word in memory.words(place + n, count)]

        return self._if_inside(read, "uint32", width // lanes, load)

    def lanes(self, index: str | None, width: int, words: Words) -> list[Self]:
        """A scope for each of `width` steps from here along the index."""
        storage = self.segment.storage
        scopes = [self.at({index: self.indices[index] + lane} if index else {}) for lane in range(width)]
        for read, loaded in words.items():
            share = storage.lanes_a_word(read.tensor)
            for lane, scope in enumerate(scopes):
                scope.known[read] = widen(loaded[lane // share], storage.dtype(read.tensor), lane % share)
        return scopes

    def store(self, node: Store, index: str | None, totals: Sequence[Value | None]) -> None:
        """Compute and store a value for each of the totals, from here along the index."""
        width = len(totals)
        scopes = self.lanes(index, width, self.load(index, width, node.value) if index else {})
        for scope, total in zip(scopes, totals, strict=True):
            if total is not None:
                scope.known[TOTAL] = total
        self.write(read_of(node.target), index, [scope.stored(node.target, node.value) for scope in scopes])

    def write(self, element: Read, index: str | None, values: Sequence[Value]) -> None:
        """From here along the index, unchecked."""
        storage, width = self.segment.storage, len(values)
        places = [scope.element(element) for scope in self.lanes(index, width, {})]
        dtype = storage.dtype(element.tensor)
        if index and width > 1 and storage.is_vector(element, index, width):
            words = narrow(values, dtype)
            for first in range(0, len(words), 4):
                memory, place = places[first * width // len(words)]
                memory.put_words(place, words[first : first + 4])
            return
        for (memory, place), value in zip(places, values, strict=True):
            stored = narrow([value, value], dtype)[0] if memory.kind == "uint16" else value
            memory[place] = stored.cast(memory.kind)

    def inside(self, limits: Mapping[str, int]) -> Value | None:
        """Whether these indices, which move in blocks of these sizes, are short of their ends. None if they must be."""
        dims = self.segment.symbols.dims
        uneven = [index for index, size in limits.items() if size > 1 and (dims[index].size or 1) % size]
        return both(*(self.indices[index] < self.segment.extent(index) for index in uneven))
