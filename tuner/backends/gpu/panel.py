"""Copying a block of an operand into shared memory. Any pointwise term is computed on the way.

A position past the end reads the last one instead, so no load needs a branch. Past the end of the depth, and where a
condition excludes a term, 0 is stored. Rows and columns past their ends give results that nobody stores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.backends.cpu.tir import Int, Value
from tuner.backends.gpu.scope import Scope, Words, narrow
from tuner.backends.gpu.shapes import PanelShape
from tuner.backends.gpu.tir import both, choose, least
from tuner.ops.ir import Expr, Read

_MOST_UNROLLED = 8


class Panel:
    def __init__(self, scope: Scope, shape: PanelShape, start: int, condition: Expr | None = None) -> None:
        """It takes the words of shared memory from `start`."""
        self.shape, self.start, self.end = shape, start, start + shape.words
        self._scope, self._code, self._condition = scope, scope.frame.code, condition
        operand = shape.operand
        self._outer, self._inner = (operand.index, operand.depth)[:: 1 if shape.along_depth else -1]
        self._turns = math.ceil(shape.copies / self._code.threads)
        self._is_even = scope.frame.plan.storage.width(self._inner, shape.width) == shape.width
        self._held = (
            self._code.registers("held", shape.held_words(self._code.threads), "uint32") if shape.ahead else None
        )

    def place(self, index: Int, depth: Int) -> Int:
        """The word that holds this element."""
        line, along = (index, depth) if self.shape.along_depth else (depth, index)
        return line * self.shape.stride + along // self.shape.lanes + self.start

    def fetch(self, index: Int, depth: Int) -> None:
        """Start the loads of a block, if this panel holds them in registers until `fill`."""
        if self._held:
            with self._copies(index, depth) as (turn, _, scope):
                words = [word for loaded in self._load(self._clamped(scope)).values() for word in loaded]
                for number, word in enumerate(words):
                    self._held[turn * len(words) + number] = word

    def fill(self, index: Int, depth: Int) -> None:
        """Store the block that starts at these positions."""
        shape, storage, term = self.shape, self._scope.frame.plan.storage, self.shape.operand.term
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
            dtype = "bfloat16" if shape.lanes == 2 else "float32"
            if (
                isinstance(term, Read)
                and term in loaded
                and storage.dtype(term.tensor) == dtype
                and not self._condition
            ):
                words = [choose(kept[0], word, 0) for word in loaded[term]]
            else:
                tests = [both(test, lane.holds(self._condition)) for test, lane in zip(kept, lanes, strict=True)]
                words = narrow([choose(t, lane.number(term), 0.0) for t, lane in zip(tests, lanes, strict=True)], dtype)
            self._code.shared.put_words(place, words)

    def _load(self, scope: Scope) -> Words:
        return scope.load(self._inner, self.shape.width, self.shape.operand.term)

    def _kept(self, turn: Int) -> Words:
        assert self._held
        storage, shape, found, at = self._scope.frame.plan.storage, self.shape, {}, turn * self.shape.loaded_words
        for read in storage.vector_reads(self._inner, shape.width, shape.operand.term):
            count = shape.width // storage.lanes_a_word(read.tensor)
            found[read], at = [self._held[at + number] for number in range(count)], at + count
        return found

    def _clamped(self, scope: Scope) -> Scope:
        frame, shape = scope.frame, self.shape
        blocks = {shape.operand.index: shape.count, shape.operand.depth: shape.depth}
        room = {self._outer: 1, self._inner: shape.width if self._is_even else 1}
        uneven = [index for index, size in blocks.items() if (frame.plan.dims[index].size or 1) % size]
        return scope.at({index: least(scope.indices[index], frame.extent(index) - room[index]) for index in uneven})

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
                line, along = (
                    code.thread // across + turn * (code.threads // across),
                    code.thread % across * shape.width,
                )
            here = (line, along) if shape.along_depth else (along, line)
            with code.when(copy < shape.copies if shape.copies % code.threads else None):
                indices = {shape.operand.index: here[0] + index, shape.operand.depth: here[1] + depth}
                yield turn, self.place(*here), self._scope.at(indices)
