"""Copying a block of an operand into shared memory. Any pointwise term is computed on the way.

A position past the end reads the last one instead, so no load needs a branch. Past the end of the depth, and where a
condition excludes a term, 0 is stored. Rows and columns past their ends give results that nobody stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tuner.backends.codegen.tir import Int, Value
from tuner.backends.gpu.opencl.builder import both, choose, least, narrow
from tuner.backends.gpu.opencl.nodes import SharedLoad
from tuner.backends.gpu.opencl.scope import Scope, Words
from tuner.ops.ir import Expr, Read

_MOST_UNROLLED = 8


class Panel:
    def __init__(self, scope: Scope, shape: SharedLoad, condition: Expr | None = None) -> None:
        self.shape, self._scope, self._condition = shape, scope, condition
        self._code, self._storage = scope.code, scope.segment.storage
        index, depth = shape.operand.index, shape.operand.depth
        self._outer, self._inner = (index, depth) if shape.along_depth else (depth, index)
        self._turns = shape.turns(self._code.threads)
        self._is_even = self._storage.width(self._inner, shape.width) == shape.width
        self._held = self._code.registers("held", shape.held_words, "uint32") if shape.held_words else None

    def place(self, index: Int, depth: Int) -> Int:
        """The word that holds this element."""
        line, along = (index, depth) if self.shape.along_depth else (depth, index)
        return line * self.shape.stride + along + self.shape.start

    def fetch(self, index: Int, depth: Int) -> None:
        """Start the loads of a block, if this panel holds them in registers until `fill`."""
        if self._held:
            with self._copies(index, depth) as (turn, _, scope):
                words = [word for loaded in self._load(self._clamped(scope)).values() for word in loaded]
                for number, word in enumerate(words):
                    self._held[turn * len(words) + number] = word

    def fill(self, index: Int, depth: Int) -> None:
        """Store the block that starts at these positions."""
        shape, term, dtype = self.shape, self.shape.operand.term, "float32"
        with self._copies(index, depth) as (turn, place, scope):
            if self._is_even:
                safe = self._clamped(scope)
                loaded = self._kept(turn) if self._held else self._load(safe)
                lanes = safe.lanes(self._inner, shape.width, loaded)
                kept = [scope.inside({shape.operand.depth: shape.depth})] * shape.width
            else:
                loaded, exact = {}, scope.lanes(self._inner, shape.width, {})
                lanes = [self._clamped(lane) for lane in exact]
                kept = [lane.inside({shape.operand.depth: shape.depth}) for lane in exact]
            copies_words = isinstance(term, Read) and term in loaded and self._storage.dtype(term.tensor) == dtype
            if copies_words and not self._condition:
                words = [choose(kept[0], word, 0) for vector in loaded.values() for word in vector]
            else:
                tests = [both(test, lane.holds(self._condition)) for test, lane in zip(kept, lanes, strict=True)]
                words = narrow([choose(t, lane.number(term), 0.0) for t, lane in zip(tests, lanes, strict=True)], dtype)
            self._code.shared.put_words(place, words)

    def _load(self, scope: Scope) -> Words:
        return scope.load(self._inner, self.shape.width, self.shape.operand.term)

    def _kept(self, turn: Int) -> Words:
        assert self._held
        storage, shape, found = self._storage, self.shape, {}
        at = turn * (shape.held_words // self._turns)
        for read in storage.vector_reads(self._inner, shape.width, shape.operand.term):
            count = shape.width // storage.lanes_a_word(read.tensor)
            found[read], at = [self._held[at + number] for number in range(count)], at + count
        return found

    def _clamped(self, scope: Scope) -> Scope:
        segment, shape = scope.segment, self.shape
        blocks = {shape.operand.index: shape.count, shape.operand.depth: shape.depth}
        room = {self._outer: 1, self._inner: shape.width if self._is_even else 1}
        uneven = [index for index, size in blocks.items() if (segment.symbols.dims[index].size or 1) % size]
        return scope.at({index: least(scope.indices[index], segment.extent(index) - room[index]) for index in uneven})

    @contextmanager
    def _copies(self, index: Int, depth: Int) -> Iterator[tuple[Int, Int, Scope]]:
        """This thread's copies: the turn, the word of shared memory, and the first element's indices."""
        code, shape = self._code, self.shape
        unroll = self._held is not None or self._turns <= _MOST_UNROLLED
        across = shape.line // shape.width
        with code.unrolled(self._turns) if unroll else code.loop(0, self._turns) as turn:
            copy: Value = code.let(code.thread + turn * code.threads, "copy")
            if code.threads % across:
                line, along = copy // across, copy % across * shape.width
            else:  # the same, in a form whose addresses differ from turn to turn by constants
                line = code.thread // across + turn * (code.threads // across)
                along = code.thread % across * shape.width
            here = (line, along) if shape.along_depth else (along, line)
            with code.when(copy < shape.copies if shape.copies % code.threads else None):
                indices = {shape.operand.index: here[0] + index, shape.operand.depth: here[1] + depth}
                yield turn, self.place(*here), self._scope.at(indices)
