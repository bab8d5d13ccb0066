"""Copying an operand into the order that a tile reads. An operand is any pointwise term, so this also computes it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tuner.backends.cpu import dots, neon, tir, vector_math
from tuner.backends.cpu.isa import Arithmetic
from tuner.backends.cpu.scope import Scope, Span
from tuner.backends.cpu.tile import Panel, Rows
from tuner.backends.cpu.tir import Int, Pointer, Value, divide_up, least, select, value_of
from tuner.lowering.algebra import reads
from tuner.lowering.nest import Nest
from tuner.lowering.stages import Operand

ROW_HEADER = 16
"""Words before the first packed row. The last of them is its scale."""
_WORDS_AHEAD = 4


def row_stride(depth: int, lanes: int, arithmetic: Arithmetic) -> int:
    """Words from one packed row to the next. A spare cache line holds a scale, and spreads rows over the cache."""
    words = -(-depth // (arithmetic.depth * lanes)) * lanes
    return words + ROW_HEADER if arithmetic.scaled or words % 256 == 0 else words


def panel_header(width: int, arithmetic: Arithmetic) -> int:
    return 2 * width if arithmetic.scaled else 0


def panel_size(depth: int, width: int, lanes: int, arithmetic: Arithmetic) -> int:
    return -(-depth // (arithmetic.depth * lanes)) * lanes * width + panel_header(width, arithmetic)


def loads_along_depth(nest: Nest, operand: Operand, prefer: bool) -> bool:
    """Whether a vector of the operand is cheaper to load along the reduction. `prefer` settles a tie."""
    depth, items = (
        sum(nest.step(read, index) == "scattered" for read in reads(operand.term))
        for index in (operand.depth, operand.index)
    )
    return prefer if depth == items else depth < items


class Packer:
    """One block of an operand: some of its rows or columns (items), over some steps of the reduction."""

    def __init__(
        self,
        scope: Scope,
        operand: Operand,
        arithmetic: Arithmetic,
        items: Span,
        steps: Span,
        banded: str | None = None,
    ) -> None:
        """`banded` names an index whose span a condition chose, so that it may start and stop anywhere."""
        self.scope, self.code, self.lanes = scope, scope.code, scope.plan.isa.lanes
        self.operand, self.arithmetic, self.items, self.steps = operand, arithmetic, items, steps
        self.banded = banded
        self.count = self.code.let(items[1] - items[0])
        self.words = self.code.let(divide_up(steps[1] - steps[0], arithmetic.depth))

    def to_rows(self, rows: Rows) -> None:
        """rows[item, word]"""
        code, bias = self.code, dots.row_bias(self.scope.plan.isa) if self.arithmetic.scaled else 0

        def store(item: Int, word: Int, value: Value) -> None:
            biased = (value.bits_as("int32") ^ bias).bits_as("float32") if bias else value
            code.store(rows.first + (item * rows.stride + word), biased)

        def scales(item: Int) -> Pointer:
            return rows.first + (item * rows.stride - 1)

        if self.arithmetic.scaled:
            self._find_scales(scales)
        words = self._words(scales)
        if self._loads_along_depth(prefer=True):
            with code.loop(0, self.count) as item, code.loop(0, self.words, self.lanes) as word:
                store(item, word, words(item, word, True))
        else:
            self._transpose(self.count, self.words, lambda item, word: words(item, word, False), store)

    def to_panels(self, panel: Panel, size: int, streams: bool = False) -> None:
        """panels[item // width, word, item % width], `size` words apart.

        Lanes past the last item hold rubbish, which reaches no real column.
        `streams` asks for longer code that suits a wide block, read along its items from beyond the caches.
        """
        code, width = self.code, panel.stride
        several = not (isinstance(self.count, int) and isinstance(width, int) and self.count <= width)

        def place(word: Int, item: Int) -> Pointer:
            return panel.first + (word * width + item + (item // width * (size - width) if several else 0))

        def store(word: Int, item: Int, value: Value) -> None:
            code.store(place(word, item), value)

        scales = functools.partial(place, -2)
        if self.arithmetic.scaled:
            self._find_scales(scales)
        words = self._words(scales)
        if streams:
            self._stream(panel, size, scales)
        elif self._loads_along_depth(prefer=False):
            self._transpose(self.words, self.count, lambda word, item: words(item, word, True), store)
        else:
            with code.loop(0, self.words) as word, code.loop(0, self.count, self.lanes) as item:
                store(word, item, words(item, word, False))
        if self.arithmetic.scaled:
            self._cancel_bias(place)
        if self.arithmetic.in_squares:
            with code.loop(0, self.words - 1, 2) as word, code.loop(0, self.count, self.lanes) as item:
                pair = neon.side_by_side(*(code.load(place(word + n, item), self.lanes) for n in range(2)))
                for n, vector in enumerate(pair):
                    store(word + n, item, vector)

    def _stream(self, panel: Panel, size: int, scales: Callable[[Int], Pointer]) -> None:
        """Step by step: the whole panels unrolled and with no mask, then the last one a register at a time."""
        code, operand, depth, width = self.code, self.operand, self.arithmetic.depth, panel.stride
        assert isinstance(width, int)
        whole, masked, count = self._words(scales, whole=True), self._words(scales), code.let(self.count // width)
        with code.loop(0, self.words) as word:
            for extra in range(depth if self.scope.plan.settings.prefetch else 0):
                later = self.scope.at({operand.depth: self.steps[0] + (word + _WORDS_AHEAD) * depth + extra})
                later.prefetch(operand.term, operand.index, self.items)
            with code.loop(0, count) as number:
                line = code.pin(panel.first + (word * width + number * size))
                for lane in range(0, width, self.lanes):
                    code.store(line + lane, whole(number * width + lane, word, False))
            with code.loop(count * width, self.count, self.lanes) as item:
                code.store(panel.first + (word * width + item + count * (size - width)), masked(item, word, False))

    def _loads_along_depth(self, prefer: bool) -> bool:
        return loads_along_depth(self.scope.plan.nest, self.operand, prefer)

    def _remaining(self, index: str, lanes: int, count: Int) -> Int | None:
        return count if index == self.banded else self.scope.remaining(index, lanes, count)

    def _along_depth(self, item: Int, word: Int) -> Value:
        """One item's elements, for a register of words."""
        lanes, first = self.lanes * self.arithmetic.depth, self.steps[0] + word * self.arithmetic.depth
        count = self._remaining(self.operand.depth, lanes, self.steps[1] - first)
        scope = self.scope.at({self.operand.index: self.items[0] + item}).across(
            self.operand.depth, first, lanes, count
        )
        value = scope.number(self.operand.term).spread(lanes)
        if scope.count is None or self.arithmetic.depth == 1:
            return value
        return select(tir.first_lanes(scope.count, lanes), value, 0.0)  # the rest of a word is multiplied too

    def _along_items(self, item: Int, word: Int, whole: bool = False) -> list[Value]:
        """A register of items, for each step of one word. `whole` says that every lane has an item."""
        count = None if whole else self._remaining(self.operand.index, self.lanes, self.count - item)
        values = []
        for extra in range(self.arithmetic.depth):
            step = self.code.let(self.steps[0] + word * self.arithmetic.depth + extra)
            scope = self.scope.at({self.operand.depth: least(step, self.steps[1] - 1) if extra else step})
            scope = scope.across(self.operand.index, self.items[0] + item, self.lanes, count)
            value = scope.number(self.operand.term).spread(self.lanes)
            values.append(select(value_of(step) < self.steps[1], value, 0.0) if extra else value)
        return values

    def _words(self, scales: Callable[[Int], Pointer], whole: bool = False) -> Callable[[Int, Int, bool], Value]:
        """A function that gives a register of words, from an item and a word on, along the depth or the items."""
        code, arithmetic = self.code, self.arithmetic

        def inverse(item: Int, lanes: int) -> Value:
            if lanes == 1:
                return code.let(1.0 / code.load(scales(item)))
            with code.loop(0, lanes) as lane:
                code.store(self.scope.staging + lane, code.load(scales(item + lane)))
            return code.let(1.0 / code.load(self.scope.staging, lanes))

        def words(item: Int, word: Int, along_depth: bool) -> Value:
            values = [self._along_depth(item, word)] if along_depth else self._along_items(item, word, whole)
            if arithmetic.scaled:
                values = [code.let(value) for value in values]
                factor = inverse(item, 1 if along_depth else self.lanes)
                values = [value * factor for value in values]
            if along_depth:
                return code.let(dots.consecutive_words(code, arithmetic, values[0]))
            return code.let(dots.interleaved_words(code, arithmetic, values))

        return words

    def _transpose(
        self, lines: Int, length: Int, load: Callable[[Int, Int], Value], store: Callable[[Int, Int, Value], None]
    ) -> None:
        """Load vectors across the lines and store them along the lines, a square of registers at a time."""
        code, lanes = self.code, self.lanes
        with code.loop(0, length, lanes) as place, code.loop(0, lines, lanes) as line:
            square = [load(line, code.let(least(place + n, length - 1))) for n in range(lanes)]
            for size in (2**n for n in range(lanes.bit_length() - 1)):
                lows = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
                highs = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
                for n in (n for n in range(lanes) if not n & size):
                    a, b = square[n], square[n + size]
                    square[n], square[n + size] = code.let(a.pick(lows, b)), code.let(a.pick(highs, b))
            for n, vector in enumerate(square):
                store(line + n, place, vector)

    def _find_scales(self, scales: Callable[[Int], Pointer]) -> None:
        """An item's largest magnitude, over 127. Magnitudes are compared as integers, so that a NaN wins."""
        code, along_depth = self.code, self._loads_along_depth(prefer=True)
        with code.loop(0, self.count, 1 if along_depth else self.lanes) as item:
            lanes = self.lanes * (self.arithmetic.depth if along_depth else 1)
            peak = code.variable(value_of(1e-35).bits_as("int32"), lanes)
            with code.loop(0, self.words, self.lanes if along_depth else 1) as word:
                for value in [self._along_depth(item, word)] if along_depth else self._along_items(item, word):
                    peak.set(tir.intrinsic("smax", peak.get(), value.bits_as("int32") & 0x7FFFFFFF))
            if along_depth:
                largest = vector_math.fold_lanes(code, peak.get(), lambda a, b: tir.intrinsic("smax", a, b))
                code.store(scales(item), largest.bits_as("float32") * (1 / 127))
                return
            code.store(self.scope.staging, peak.get().bits_as("float32") * (1 / 127))
            with code.loop(0, self.lanes) as lane:
                code.store(scales(item + lane), code.load(self.scope.staging + lane))

    def _cancel_bias(self, place: Callable[[Int, Int], Pointer]) -> None:
        """Each column's sum starts at minus what the rows' bias will add to it."""
        code = self.code
        bias = value_of(dots.row_bias(self.scope.plan.isa), "int32").bits_as("float32")
        with code.loop(0, self.count, self.lanes) as item:
            total = code.variable(value_of(0, "int32"), self.lanes)
            with code.loop(0, self.words) as word:
                column = code.load(place(word, item), self.lanes)
                total.set(dots.dot(self.arithmetic, total.get(), bias, column))
            code.store(place(-1, item), (0 - total.get()).bits_as("float32"))


def rows_in_place(scope: Scope, operand: Operand, arithmetic: Arithmetic, first_row: Int, first_step: Int) -> Rows:
    read = reads(operand.term)[0]
    first = scope.at({operand.index: first_row, operand.depth: first_step}).address(read)
    if scope.storage[read.tensor].triangle:
        return Rows(scope.code.pin(first), first_row + 1, triangle=True)
    return Rows(scope.code.pin(first.as_kind("float32")), scope.stride(read, operand.index) // arithmetic.depth)
