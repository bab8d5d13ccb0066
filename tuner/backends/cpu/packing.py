"""Copying an operand into the order that a tile reads. An operand is any pointwise term, so this also computes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tuner.backends.codegen.tir import Int, Span, Value, divide_up, select, value_of
from tuner.backends.cpu import dots, llvm, neon, vector_math
from tuner.backends.cpu.lanes import stride_of
from tuner.backends.cpu.llvm import Pointer, least
from tuner.backends.cpu.nodes import BlockLoad, PanelsLoad, RowsLoad
from tuner.backends.cpu.product_tiling import loads_along_depth
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel, Rows
from tuner.lowering.algebra import reads

_WORDS_AHEAD = 4
_ROWS_AHEAD = 32
_TOP_BITS = -0x7F7F7F80
_SHIFTED_STEPS = 252
"""From a row's least value to its largest. Rounding may add a step at either end. Being even, it keeps ±1 exact."""
_SHORT_SUM = 124
"""What the positive steps of a column that meet in one 16-bit sum may add up to, and likewise the negative ones.

Rounding four steps adds at most 2, and a row's bytes are at most 255: 126 * 255 fits. Four equal steps are 31 each.
"""


class Packer:
    """One block of an operand: some of its rows or columns (items), over some steps of the reduction."""

    def __init__(self, scope: Scope, load: BlockLoad, items: Span, steps: Span) -> None:
        self.scope, self.code, self.lanes = scope, scope.code, load.tile.lanes
        self.load, self.operand, self.items, self.steps = load, load.operand, items, steps
        self.kernel, self.packing = load.tile.kernel, load.tile.kernel.packing
        self.count = self.code.let(items[1] - items[0])
        self.words = self.code.let(divide_up(steps[1] - steps[0], self.packing.depth))

    def to_rows(self, rows: Rows) -> None:
        """rows[item, word]"""
        code, bias = self.code, self.packing.row_bias

        def store(item: Int, word: Int, value: Value) -> None:
            biased = (value.bits_as("int32") ^ bias).bits_as("float32") if bias else value
            code.store(rows.first + (item * rows.stride + word), biased)

        def scales(item: Int) -> Pointer:
            return rows.first + (item * rows.stride - 1)

        if self.packing.zero_points:
            with code.loop(0, self.count) as item:
                self._shifted_row(item, scales(item), store)
            return
        if self.packing.scaled:
            self._find_scales(scales, short_sums=False)
        words = self._words(scales)
        if self.load.along_depth:
            with code.loop(0, self.count) as item, code.loop(0, self.words, self.lanes) as word:
                store(item, word, words(item, word, True))
        else:
            self._transpose(False, words, store)

    def _shifted_row(self, item: Int, scale: Pointer, store: Callable[[Int, Int, Value], None]) -> None:
        """The row's range always takes in 0, and the shift is whole, so that 0 stays exact.

        As signed integers the bits of the largest value win, and as unsigned those of the least. So does a NaN.
        """
        code, lanes = self.code, self.lanes
        most, least_ = (code.variable(value_of(start).bits_as("int32"), lanes) for start in (1e-35, -1e-35))
        with code.loop(0, self.words, lanes) as word:
            bits = code.let(self._along_depth(item, word).bits_as("int32"))
            for first in range(0, bits.lanes, lanes):
                part = code.let(bits.pick(range(first, first + lanes)))
                most.set(llvm.intrinsic("smax", most.get(), part))
                least_.set(llvm.intrinsic("umax", least_.get(), part))
        high, low = (
            code.let(
                vector_math.fold_lanes(code, each.get(), functools.partial(llvm.intrinsic, how)).bits_as("float32")
            )
            for each, how in ((most, "smax"), (least_, "umax"))
        )
        step = code.let(high * (1 / _SHIFTED_STEPS) - low * (1 / _SHIFTED_STEPS))
        inverse = code.let(1.0 / step)
        shift = code.let(((high + low) * inverse * -0.5 + vector_math.ROUNDER) - vector_math.ROUNDER)
        code.store(scale, step)
        code.store(scale + -1, shift * (1 / 128) - (0.0 if self.packing.row_bias else 1.0))
        with code.loop(0, self.words, lanes) as word:
            shifted = self._along_depth(item, word) * inverse + shift
            store(item, word, code.let(dots.consecutive_words(code, self.packing, shifted)))

    def panel_scales(self, panel: Panel, load: PanelsLoad) -> None:
        """Those of a single panel."""
        self._find_scales(lambda item: panel.first + (item - 2 * load.tile.width), self.packing.short_sums)

    def to_panels(self, panel: Panel, load: PanelsLoad, has_scales: bool = False) -> None:
        """panels[item // width, word, item % width]

        Lanes past the last item hold rubbish, which reaches no real column.
        """
        code, width, size = self.code, load.tile.width, load.panel_words
        several = not (isinstance(self.count, int) and self.count <= width)

        def place(word: Int, item: Int) -> Pointer:
            return panel.first + (word * width + item + (item // width * (size - width) if several else 0))

        def store(word: Int, item: Int, value: Value) -> None:
            code.store(place(word, item), value)

        scales = functools.partial(place, -2)
        if self.packing.scaled and not has_scales:
            self._find_scales(scales, self.packing.short_sums)
        words = self._words(scales)
        if load.streams:
            self._stream(panel, load, scales)
        elif load.along_depth:
            self._transpose(True, words, store)
        else:
            with code.loop(0, self.words) as word, code.loop(0, self.count, self.lanes) as item:
                store(word, item, words(item, word, False))
        if self.packing.scaled:
            self._cancel_bias(place)
        if self.kernel.in_squares:
            with code.loop(0, self.words - 1, 2) as word, code.loop(0, self.count, self.lanes) as item:
                pair = neon.side_by_side(*(code.load(place(word + n, item), self.lanes) for n in range(2)))
                for n, vector in enumerate(pair):
                    store(word + n, item, vector)

    def _stream(self, panel: Panel, load: PanelsLoad, scales: Callable[[Int], Pointer]) -> None:
        """Step by step: the whole panels unrolled and with no mask, then the last one a register at a time."""
        code, operand, depth = self.code, self.operand, self.packing.depth
        width, size = load.tile.width, load.panel_words
        whole, masked, count = self._words(scales, whole=True), self._words(scales), code.let(self.count // width)
        with code.loop(0, self.words) as word:
            for extra in range(depth if load.prefetch else 0):
                later = self.scope.at({operand.depth: self.steps[0] + (word + _WORDS_AHEAD) * depth + extra})
                later.prefetch(operand.term, operand.index, self.items)
            with code.loop(0, count) as number:
                line = code.pin(panel.first + (word * width + number * size))
                for lane in range(0, width, self.lanes):
                    code.store(line + lane, whole(number * width + lane, word, False))
            with code.loop(count * width, self.count, self.lanes) as item:
                code.store(panel.first + (word * width + item + count * (size - width)), masked(item, word, False))

    def _remaining(self, index: str, lanes: int, count: Int) -> Int | None:
        return count if index == self.load.banded else self.scope.remaining(index, lanes, count)

    def _along_depth(self, item: Int, word: Int) -> Value:
        """One item's elements, for a register of words."""
        lanes, first = self.lanes * self.packing.depth, self.steps[0] + word * self.packing.depth
        count = self._remaining(self.operand.depth, lanes, self.steps[1] - first)
        scope = self.scope.at({self.operand.index: self.items[0] + item}).across(
            self.operand.depth, first, lanes, count
        )
        value = scope.number(self.operand.term).spread(lanes)
        if scope.count is None or self.packing.depth == 1:
            return value
        return select(llvm.first_lanes(scope.count, lanes), value, 0.0)  # the rest of a word is multiplied too

    def _along_items(self, item: Int, word: Int, whole: bool = False) -> list[Value]:
        """A register of items, for each step of one word. `whole` says that every lane has an item."""
        count = None if whole else self._remaining(self.operand.index, self.lanes, self.count - item)
        values = []
        for extra in range(self.packing.depth):
            step = self.code.let(self.steps[0] + word * self.packing.depth + extra)
            scope = self.scope.at({self.operand.depth: least(step, self.steps[1] - 1) if extra else step})
            scope = scope.across(self.operand.index, self.items[0] + item, self.lanes, count)
            value = scope.number(self.operand.term).spread(self.lanes)
            values.append(select(value_of(step) < self.steps[1], value, 0.0) if extra else value)
        return values

    def _words(self, scales: Callable[[Int], Pointer], whole: bool = False) -> Callable[[Int, Int, bool], Value]:
        """A function that gives a register of words, from an item and a word on, along the depth or the items."""
        code, packing = self.code, self.packing

        def inverse(item: Int, lanes: int) -> Value:
            if lanes == 1:
                return code.let(1.0 / code.load(scales(item)))
            with code.loop(0, lanes) as lane:
                code.store(self.scope.staging + lane, code.load(scales(item + lane)))
            return code.let(1.0 / code.load(self.scope.staging, lanes))

        def words(item: Int, word: Int, along_depth: bool) -> Value:
            values = [self._along_depth(item, word)] if along_depth else self._along_items(item, word, whole)
            if packing.scaled:
                values = [code.let(value) for value in values]
                factor = inverse(item, 1 if along_depth else self.lanes)
                values = [value * factor for value in values]
            if along_depth:
                return code.let(dots.consecutive_words(code, packing, values[0]))
            return code.let(dots.interleaved_words(code, packing, values))

        return words

    def _transpose(
        self, along_depth: bool, words: Callable[[Int, Int, bool], Value], store: Callable[[Int, Int, Value], None]
    ) -> None:
        """Load vectors across the lines and store them along the lines, a square of registers at a time."""
        code, lanes = self.code, self.lanes
        lines, length = (self.words, self.count) if along_depth else (self.count, self.words)
        with code.loop(0, length, lanes) as place, code.loop(0, lines, lanes) as line:
            self._fetch_next_square(along_depth, *((place, line) if along_depth else (line, place)))
            places = [code.let(least(place + n, length - 1)) for n in range(lanes)]
            square = [words(at, line, True) if along_depth else words(line, at, False) for at in places]
            for size in (2**n for n in range(lanes.bit_length() - 1)):
                lows = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
                highs = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
                for n in (n for n in range(lanes) if not n & size):
                    a, b = square[n], square[n + size]
                    square[n], square[n + size] = code.let(a.pick(lows, b)), code.let(a.pick(highs, b))
            for n, vector in enumerate(square):
                store(line + n, place, vector)

    def _fetch_next_square(self, along_depth: bool, item: Int, word: Int) -> None:
        """The later rows of a ragged argument, which a CPU cannot guess: each is read a line at a time, in turn."""
        operand, nest = self.operand, self.scope.segment.plan.nest
        row, along = (operand.index, operand.depth) if along_depth else (operand.depth, operand.index)
        corner = {operand.index: self.items[0] + item, operand.depth: self.steps[0] + word * self.packing.depth}
        if not nest.symbols.dims[row].ragged:
            return
        for read in dict.fromkeys(reads(operand.term)):
            if (stride := stride_of(nest, read, row)) and nest.step(read, along) == "contiguous":
                first = self.code.pin(self.scope.at(corner).address(read))
                for later in range(_ROWS_AHEAD, _ROWS_AHEAD + self.lanes):
                    self.code.prefetch(first + later * stride)

    def _find_scales(self, scales: Callable[[Int], Pointer], short_sums: bool) -> None:
        """An item's largest magnitude over 127, or with `short_sums`, its largest sum of one sign over `_SHORT_SUM`.

        Magnitudes are compared as integers, so that a NaN wins.
        """
        code, along_depth = self.code, loads_along_depth(self.scope.segment.plan.nest, self.operand, prefer=True)
        factor, words_a_turn = (4 / _SHORT_SUM, 2) if short_sums else (1 / 127, 1)
        with code.loop(0, self.count, 1 if along_depth else self.lanes) as item:
            lanes = self.lanes * (self.packing.depth if along_depth and not short_sums else 1)
            largest = code.variable(value_of(1e-35).bits_as("int32"), lanes)
            with code.loop(0, self.words, self.lanes if along_depth else words_a_turn) as word:
                if short_sums:
                    values = [_quarter_of_larger_sum(steps) for steps in self._summed_steps(item, word, along_depth)]
                else:
                    values = [self._along_depth(item, word)] if along_depth else self._along_items(item, word)
                for value in values:
                    largest.set(llvm.intrinsic("smax", largest.get(), value.bits_as("int32") & 0x7FFFFFFF))
            if along_depth:
                folded = vector_math.fold_lanes(code, largest.get(), lambda a, b: llvm.intrinsic("smax", a, b))
                code.store(scales(item), folded.bits_as("float32") * factor)
                return
            code.store(self.scope.staging, largest.get().bits_as("float32") * factor)
            with code.loop(0, self.lanes) as lane:
                code.store(scales(item + lane), code.load(self.scope.staging + lane))

    def _summed_steps(self, item: Int, word: Int, along_depth: bool) -> list[list[Value]]:
        """Sets of four registers whose lanes meet in one 16-bit sum: steps 0, 1, 4 and 5 of eight, or 2, 3, 6 and 7."""
        code = self.code
        if along_depth:
            steps = code.let(self._along_depth(item, word))
            firsts = [pair + half for pair in range(0, steps.lanes, 8) for half in (0, 2)]
            return [[code.let(steps.pick([first + extra for first in firsts])) for extra in (0, 1, 4, 5)]]
        even = [code.let(value) for value in self._along_items(item, word)]
        odd = self._along_items(item, code.let(least(word + 1, self.words - 1)))
        odd = [code.let(select(value_of(word + 1) < self.words, value, 0.0)) for value in odd]
        return [even[:2] + odd[:2], even[2:] + odd[2:]]

    def _cancel_bias(self, place: Callable[[Int, Int], Pointer]) -> None:
        """Each column's sum starts at minus what the rows' bias will add to it: at -128 times its bytes.

        Zero points need that figure too, so with them it is the start even where rows have no bias.
        """
        code, is_signed = self.code, self.packing.zero_points and not self.packing.row_bias
        bias = value_of(_TOP_BITS if is_signed else self.packing.row_bias, "int32").bits_as("float32")
        with code.loop(0, self.count, self.lanes) as item:
            total = code.variable(value_of(0, "int32"), self.lanes)
            with code.loop(0, self.words) as word:
                column = code.load(place(word, item), self.lanes)
                total.set(dots.dot(self.kernel.instruction, total.get(), bias, column))
            code.store(place(-1, item), (total.get() if is_signed else 0 - total.get()).bits_as("float32"))


def _quarter_of_larger_sum(values: Sequence[Value]) -> Value:
    """Of the sum of the positive values and that of the negative ones. It cannot overflow, and it keeps a NaN."""
    eighths = [value * 0.125 for value in values]
    magnitudes = [llvm.intrinsic("fabs", each) for each in eighths]
    return sum(magnitudes, llvm.intrinsic("fabs", sum(eighths[1:], eighths[0])))


def rows_in_place(scope: Scope, load: RowsLoad, first_row: Int, first_step: Int) -> Rows:
    operand, read, packing = load.operand, reads(load.operand.term)[0], load.tile.kernel.packing
    first = scope.at({operand.index: first_row, operand.depth: first_step}).address(read)
    if scope.storage[read.tensor].triangle:
        return Rows(scope.code.pin(first), first_row + 1, triangle=True)
    return Rows(scope.code.pin(first.as_kind("float32")), scope.stride(read, operand.index) // packing.depth)
