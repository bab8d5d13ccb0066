"""Two contractions with a softmax between them, a block of keys at a time. Scratch does not grow with a length.

Scores are held transposed, a query in each lane. The softmax then needs no work across lanes, the keys are read
as they lie, and the weights are already in the order that the second product broadcasts them in.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tuner.backends.cpu import dots, vector_math
from tuner.backends.cpu.memory import Arena
from tuner.backends.cpu.packing import ROW_HEADER, Packer, panel_header, panel_size, row_stride, rows_in_place
from tuner.backends.cpu.scope import Scope, Span
from tuner.backends.cpu.steps import Steps, steps_of
from tuner.backends.cpu.tile import Panel, Rows, each_size, emit_tile, row_mask, row_tiles
from tuner.backends.cpu.tir import Int, Value, compare, divide_up, least, multiply_add, select, value_of
from tuner.lowering.algebra import reads
from tuner.lowering.definitions import read_of
from tuner.lowering.fusion import LOWEST_FLOAT
from tuner.lowering.stages import SoftmaxContraction
from tuner.ops.ir import Expr

_PREFETCH_LIMIT = 512
"""Rows longer than this are streams that the CPU finds by itself."""


class OnlineSoftmaxEmitter:
    """
    for block of queries:
        pack the queries, transposed
        for block of keys:                                  # those that the condition leaves
            for panel of queries:
                scores[key, query] = tile(keys, panel)
                peak = max(peak, scores);  weights = exp(scores - peak);  fade = exp(old peak - peak)
                mass = mass * fade + sum(weights)
                totals[query, :] = totals * fade + tile(weights, values)
        store value(totals / mass)
    """

    def __init__(self, scope: Scope, stage: SoftmaxContraction, arena: Arena) -> None:
        self.scope, self.stage, self.code, self.settings = scope, stage, scope.code, scope.plan.settings
        plan, s = scope.plan, self.settings
        self.tile, self.value_tile, self.lanes = plan.tile(stage), plan.value_tile(), plan.isa.lanes
        self.depth, self.columns = (plan.dims[name].size or 1 for name in (stage.keys.depth, stage.values.index))
        self.outer = [name for name in stage.target.dims if name not in (stage.queries.index, stage.values.index)]
        self.packs_keys, self.packs_values = plan.packs_rows(stage), plan.packs_values(stage)
        width, panels = self.tile.width, math.ceil(s.row_block / self.tile.width)
        self.total_stride = math.ceil(self.columns / self.lanes) * self.lanes
        self.query_words = panel_size(self.depth, width, self.lanes, self.tile.arithmetic)
        self.key_stride = row_stride(self.depth, self.lanes, self.tile.arithmetic)
        self.value_words = panel_size(s.key_block, self.value_tile.width, self.lanes, self.value_tile.arithmetic)
        self.scores = Panel(arena.take((s.key_block + 16) * width), width)
        self.peaks, self.masses, self.fades = (arena.take(n * width) for n in (panels, panels, 1))
        self.started = arena.take(panels)
        self.packed_queries = arena.take(panels * self.query_words)
        self.packed_keys = arena.take(ROW_HEADER + (s.key_block + 16) * self.key_stride * self.packs_keys) + ROW_HEADER
        value_panels = math.ceil(self.columns / self.value_tile.width)
        self.packed_values = arena.take(value_panels * self.value_words * self.packs_values)
        self.totals, self.addends_row = arena.take((panels + 1) * width * self.total_stride), panels * width

    def emit(self) -> None:
        code, stage, s = self.code, self.stage, self.settings
        rows = self.scope.span(stage.queries.index)
        with self.scope.loops(self.outer) as self.scope, code.loop(*rows, s.row_block) as row:
            self.rows = row, code.let(least(row + s.row_block, rows[1]))
            with code.loop(*self.rows, self.tile.width) as first:
                self._start_panel(self._panel_rows(first))
            needed = self._steps((0, self.scope.segment.extent(stage.keys.index)), self.rows)
            with code.loop(needed.start, needed.stop, s.key_block) as key:
                self.keys = key, code.let(least(key + s.key_block, needed.stop))
                self._emit_key_block(key <= needed.start)
            self._finish()

    def _steps(self, offered: Span, rows: Span) -> Steps:
        return steps_of(
            self.scope, self.stage.condition, self.stage.keys.index, offered, self.stage.queries.index, rows
        )

    def _panel_rows(self, first: Value) -> Span:
        return first, self.code.let(least(first + self.tile.width, self.rows[1]))

    def _query_panel(self, first: Int) -> Panel:
        place = (first - self.rows[0]) // self.tile.width * self.query_words
        return Panel(
            self.packed_queries + (place + panel_header(self.tile.width, self.tile.arithmetic)), self.tile.width
        )

    def _start_panel(self, rows: Span) -> None:
        code, place = self.code, rows[0] - self.rows[0]
        packer = Packer(self.scope, self.stage.queries, self.tile.arithmetic, rows, (0, self.depth))
        packer.to_panels(self._query_panel(rows[0]), self.query_words)
        code.store(self.started + place // self.tile.width, 0.0)
        for lane in range(0, self.tile.width, self.lanes):
            # Not -inf, so that a row whose scores all are has weights of 0 and not NaN.
            code.store(self.peaks + (place + lane), value_of(LOWEST_FLOAT, lanes=self.lanes))
            code.store(self.masses + (place + lane), value_of(0.0, lanes=self.lanes))

    def _emit_key_block(self, first_block: Value) -> None:
        code, scope, stage = self.code, self.scope, self.stage
        banded = stage.keys.index if stage.condition else None
        if self.packs_keys:
            keys = Rows(self.packed_keys, self.key_stride)
            Packer(scope, stage.keys, self.tile.arithmetic, self.keys, (0, self.depth), banded).to_rows(keys)
        else:
            keys = rows_in_place(scope, stage.keys, self.tile.arithmetic, self.keys[0], 0)
        if self.packs_values:
            packer = Packer(scope, stage.values, self.value_tile.arithmetic, (0, self.columns), self.keys, banded)
            packer.to_panels(self._value_panel(0), self.value_words)
        with code.loop(*self.rows, self.tile.width) as first:
            rows = self._panel_rows(first)
            needed = self._steps(self.keys, rows)
            with code.when(compare("<", needed.start, needed.stop)):
                self._score(keys, rows, (needed.start, needed.stop), first <= self.rows[0])
                with code.loop(*rows, self.lanes) as row:
                    self._weigh((row, code.let(least(row + self.lanes, rows[1]))), code.let(row - first))
                self._gather_values(rows, first_block)

    def _value_panel(self, column: Int) -> Panel:
        values = self.stage.values
        if self.packs_values:
            return Panel(self.packed_values + column // self.value_tile.width * self.value_words, self.value_tile.width)
        read = reads(values.term)[0]
        first = self.scope.at({values.index: column, values.depth: self.keys[0]}).address(read)
        return Panel(first, self.scope.stride(read, values.depth))

    def _score(self, keys: Rows, rows: Span, needed: Span, first_panel: Value) -> None:
        code, stage, step = self.code, self.stage, self.settings.tail_step
        words = math.ceil(self.depth / self.tile.arithmetic.depth)
        queries = self._query_panel(rows[0])

        def with_width(vectors: int) -> None:
            tile = self.tile.narrowed(vectors)
            with row_tiles(code, needed, tile, step, self.packs_keys) as (span, _):
                with code.when(first_panel):
                    self._prefetch(
                        span,
                        stage.keys.index,
                        (stage.keys.term, stage.keys.depth),
                        (stage.values.term, stage.values.index),
                    )
                place = code.let(span[0] - self.keys[0])
                result = Panel(self.scores.first + place * self.scores.stride, self.scores.stride)

                def variant(height: int) -> None:
                    shape = replace(tile, rows=height)
                    unroll = self.settings.unroll if shape == self.tile else 1
                    steps = Steps(0, 0, words, words)
                    emit_tile(code, shape, keys.from_row(place), queries, steps, result, unroll=unroll)

                each_size(code, span[1] - span[0], tile.heights(step, self.packs_keys), variant)

        each_size(code, code.let(divide_up(rows[1] - rows[0], self.lanes)), self.tile.widths(None), with_width)

    def _weigh(self, rows: Span, lane: Value) -> None:
        """Turn one vector of queries' scores into weights, in place."""
        code, stage, lanes, isa = self.code, self.stage, self.lanes, self.scope.plan.isa
        arithmetic = self.value_tile.arithmetic
        steps = self._steps(self.keys, rows).in_words(code, self.keys[0], arithmetic.depth)
        scope = self.scope.across(stage.queries.index, rows[0], lanes, rows[1] - rows[0])
        scores, place = code.pin(self.scores.first + lane), rows[0] - self.rows[0]
        old_peak = code.load(self.peaks + place, lanes)
        peak = code.variable(old_peak)

        def transform(word: Value, edge: bool) -> None:
            for extra in range(arithmetic.depth):
                step = code.let(word * arithmetic.depth + extra)
                key, pointer = code.let(self.keys[0] + step), scores + step * self.tile.width
                inner = scope.at({stage.keys.index: least(key, self.keys[1] - 1) if edge and extra else key})
                score = inner.with_total(code.load(pointer, lanes)).number(stage.score)
                if edge and stage.condition:
                    score = select(inner.test(stage.condition), score, -math.inf)
                score = code.let(select(key < self.keys[1], score, -math.inf) if edge and extra else score)
                code.store(pointer, score)
                # A NaN is passed over here. It reaches the row's result through its weight.
                peak.set(select(score > peak.get(), score, peak.get()))

        with code.loop(steps.core_start, steps.core_stop) as word:
            transform(word, False)
        if stage.condition or arithmetic.depth > 1:
            with steps.edges(code) as word:
                transform(word, True)

        new_peak, mass = peak.get(), code.variable(0.0, lanes)
        with code.loop(steps.start, steps.stop) as word:
            pointers = [scores + (word * arithmetic.depth + n) * self.tile.width for n in range(arithmetic.depth)]
            weights = [vector_math.exp(code, isa, code.load(pointer, lanes) - new_peak) for pointer in pointers]
            mass.set(mass.get() + sum(weights[1:], weights[0]))
            code.store(scores + word * self.tile.width, dots.interleaved_words(code, arithmetic, weights))
        fade = vector_math.exp(code, isa, old_peak - new_peak)
        code.store(self.fades + lane, fade)
        code.store(self.peaks + place, new_peak)
        code.store(self.masses + place, multiply_add(code.load(self.masses + place, lanes), fade, mass.get()))

    def _gather_values(self, rows: Span, first_block: Value) -> None:
        code, stage, tile = self.code, self.stage, self.value_tile
        place = code.let(rows[0] - self.rows[0])
        flag, totals = self.started + place // self.tile.width, code.pin(self.totals + place * self.total_stride)
        started = code.load(flag) > 0.0
        code.store(flag, 1.0)
        # The first block's sums are the totals. Later ones go beside them, and are then folded in.
        sums = code.pin(self.totals + select(started, self.addends_row, place) * self.total_stride)
        with code.loop(0, self.columns, tile.width) as column, row_tiles(code, rows, tile, 1, False) as (span, _):
            with code.when(first_block & (column < 1)):
                self._prefetch(
                    span,
                    stage.queries.index,
                    (stage.queries.term, stage.queries.depth),
                    (read_of(stage.target), stage.values.index),
                )
            row = code.let(span[0] - rows[0])
            weights, values = Rows(self.scores.first + row, 1, self.tile.width), self._value_panel(column)
            result = Panel(sums + (row * self.total_stride + column), self.total_stride)
            if stage.condition:
                steps = self._steps(self.keys, span).in_words(code, self.keys[0], tile.arithmetic.depth)
                mask = row_mask(self.scope, stage.condition, stage.queries.index, span, stage.keys.index, self.keys)
            else:
                words = code.let(divide_up(self.keys[1] - self.keys[0], tile.arithmetic.depth))
                steps, mask = Steps(0, 0, words, words), None

            def variant(height: int, vectors: int) -> None:
                shape = replace(tile, rows=height, vectors=vectors)
                unroll = self.settings.unroll if shape == tile else 1
                emit_tile(code, shape, weights, values, steps, result, mask=mask, unroll=unroll)

            def with_width(vectors: int) -> None:
                each_size(code, span[1] - span[0], tile.heights(1, False), lambda height: variant(height, vectors))

            each_size(
                code, code.let(divide_up(self.columns - column, self.lanes)), tile.widths(self.columns), with_width
            )
        with code.when(started), code.loop(0, rows[1] - rows[0]) as row:
            fade = code.load(self.fades + row)
            with code.loop(0, self.total_stride, self.lanes) as column:
                old, new = (p + (row * self.total_stride + column) for p in (totals, sums))
                code.store(old, multiply_add(code.load(old, self.lanes), fade, code.load(new, self.lanes)))

    def _prefetch(self, rows: Span, index: str, *terms: tuple[Expr, str]) -> None:
        """Fetch the same rows for the next turn of the outer loop, or after its last turn for the next segment.

        Heads lie side by side, so one head's rows are short and far apart, and the CPU cannot guess them.
        """
        if not self.settings.prefetch or not self.outer or max(self.depth, self.columns) > _PREFETCH_LIMIT:
            return
        code, scope, outer = self.code, self.scope, self.outer[-1]
        following = code.let(value_of(scope.indices[outer] + 1))
        wraps = following >= scope.segment.extent(outer)
        scope = scope.at({outer: code.let(select(wraps, 0, following))})
        shift = code.let(select(wraps, scope.segment.extent(index), 0))
        with code.loop(rows[0] + shift, rows[1] + shift) as row:
            for term, along in terms:
                scope.at({index: row}).prefetch(term, along, (0, scope.segment.extent(along)))

    def _finish(self) -> None:
        code, stage, lanes = self.code, self.stage, self.lanes
        with code.loop(*self.rows) as row:
            place = row - self.rows[0]
            mass = code.load(self.masses + place)
            scale, empty = code.let(1.0 / mass), compare("==", mass, 0.0)
            with code.loop(0, self.columns, lanes) as column:
                total = select(empty, 0.0, code.load(self.totals + (place * self.total_stride + column), lanes) * scale)
                count = self.scope.remaining(stage.values.index, lanes, self.columns - column)
                scope = self.scope.at({stage.queries.index: row}).across(stage.values.index, column, lanes, count)
                scope = scope.with_total(total)
                scope.write(stage.target, scope.number(stage.value))
