"""A softmax between two products, with its scores only ever in registers. A block has one tile of queries.

This is the tiling of FlashAttention-2 (Dao, 2023).

for keys in band, by block_columns:
    fill the keys' and the values' panels; start loading the next
    scores = score(queries times keys), masked where the block is not in the band's core
    peak = max(peak, scores);  weights = exp(scores - peak)
    total = total * exp(old peak - peak) + sum(weights)
    sums = sums * exp(old peak - peak) + weights times values
store value(sums / total)
"""

from __future__ import annotations

import math

from tuner.backends.cpu.tir import Int, Value, compare
from tuner.backends.gpu.contraction import store_tile
from tuner.backends.gpu.frame import Frame
from tuner.backends.gpu.panel import Panel
from tuner.backends.gpu.scope import Scope
from tuner.backends.gpu.tile import Tile, make_tile
from tuner.backends.gpu.tir import both, call, choose, least, real
from tuner.lowering.fusion import LOWEST_FLOAT
from tuner.lowering.stages import SoftmaxContraction

_LOG2_E = 1 / math.log(2)


def _larger(a: Value, b: Value) -> Value:
    """It drops a NaN, which reaches the result through its own weight."""
    return call("fmaxf", "float32", a, b)


def _weight(score: Value, peak: Value) -> Value:
    return call("power_of_two", "float32", call("difference", "float32", score, peak) * real(_LOG2_E))


def _inverse(total: Value) -> Value:
    return choose(compare("==", total, 0.0), real(0), 1.0 / total)


class OnlineSoftmax:
    def __init__(self, frame: Frame, stage: SoftmaxContraction) -> None:
        self.frame, self.code, self.stage, self.scope = frame, frame.code, stage, Scope(frame, frame.firsts)
        self.scores, self.mixing = frame.plan.scores(stage), frame.plan.mixing(stage)
        self.row, self.key, self.column = stage.queries.index, stage.keys.index, stage.values.index
        self.block, self.whole = self.scores.tile.columns, frame.plan.holds_queries(stage)
        self.queries = Panel(self.scope, self.scores.rows, 0)
        self.keys = Panel(self.scope, self.scores.columns, self.queries.end)
        self.values = Panel(self.scope, self.mixing.columns, self.keys.end)
        self.spare = self.values.end + self.mixing.rows.words

    def emit(self) -> None:
        code, rows = self.code, self.mixing.tile.thread_rows
        start, _, _, stop = self._band(0, self.frame.extent(self.key))
        start = code.let(start // self.block * self.block, "start")
        self._fetch(start, stop)
        if self.whole:
            self.queries.fill(self.frame.firsts[self.row], 0)
        result = make_tile(code, self.mixing.tile)
        self.peaks = code.registers("peaks", rows, fill=real(LOWEST_FLOAT))
        self.totals = code.registers("totals", rows, fill=0.0)
        """Of this thread's own columns, until the end."""
        with code.loop(start, stop, self.block) as first:
            scores = self._dots(first, stop)
            self._score(scores, first)
            self._weigh(scores, result)
            result.multiply_weights(scores, lambda: Panel(self.scope, self.mixing.rows, self.values.end), self.values)
            code.barrier()
        result.combine_rows(self.totals, Value.__add__, self.spare)
        with code.unrolled(rows) as row:
            self._scale(result, row, _inverse(self.totals[row]))
        alone = (lambda here: self._alone(here, start, stop)) if self.stage.condition else None
        store_tile(self.scope, self.stage, result, self.row, self.column, alone)

    def _band(self, start: Int, stop: Int) -> list[Value]:
        return self.scope.band(self.stage.condition, self.key, self.row, self.scores.tile.rows, (start, stop))

    def _fetch(self, first: Value, stop: Value) -> None:
        with self.code.when(first < stop):
            self.keys.fetch(first, 0)
            self.values.fetch(self.frame.firsts[self.column], first)

    def _dots(self, first: Value, stop: Value) -> Tile:
        code, tile = self.code, make_tile(self.code, self.scores.tile)
        self.values.fill(self.frame.firsts[self.column], first)
        if self.whole:
            self.keys.fill(first, 0)
            code.barrier()
            self._fetch(first + self.block, stop)
            tile.multiply(self.queries, self.keys)
            return tile
        with code.loop(0, self.frame.extent(self.stage.keys.depth), self.scores.rows.depth) as depth:
            self.queries.fill(self.frame.firsts[self.row], depth)
            self.keys.fill(first, depth)
            code.barrier()
            tile.multiply(self.queries, self.keys)
            code.barrier()
        return tile

    def _score(self, tile: Tile, first: Value) -> None:
        code, extent = self.code, self.frame.extent(self.key)

        def cell(row: Int, column: Int) -> Scope:
            query = least(self.frame.firsts[self.row] + tile.row(row), self.frame.extent(self.row) - 1)
            key = least(first + tile.column(column), extent - 1)
            return self.scope.at({self.row: query, self.key: key}, tile.sums[tile.at(row, column)])

        with tile.cells() as (row, column):
            tile.sums[tile.at(row, column)] = cell(row, column).number(self.stage.score)
        _, core_start, core_stop, _ = self._band(first, least(first + self.block, extent))
        with code.when((core_start > first) | (core_stop < first + self.block)), tile.cells() as (row, column):
            included = both(first + tile.column(column) < extent, cell(row, column).holds(self.stage.condition))
            tile.sums[tile.at(row, column)] = choose(included, tile.sums[tile.at(row, column)], real(-math.inf))

    def _weigh(self, scores: Tile, result: Tile) -> None:
        code, rows = self.code, scores.shape.thread_rows
        peaks = code.registers("new_peaks", rows)
        with code.unrolled(rows) as row:
            peaks[row] = self.peaks[row]
        with scores.cells() as (row, column):
            peaks[row] = _larger(peaks[row], scores.sums[scores.at(row, column)])
        scores.combine_rows(peaks, _larger, self.spare)
        with code.unrolled(rows) as row:
            decay = code.let(_weight(self.peaks[row], peaks[row]), "decay")
            self.peaks[row], self.totals[row] = peaks[row], self.totals[row] * decay
            self._scale(result, row, decay)
        with scores.cells() as (row, column):
            at = scores.at(row, column)
            scores.sums[at] = _weight(scores.sums[at], peaks[row])
            self.totals[row] = self.totals[row] + scores.sums[at]

    def _scale(self, tile: Tile, row: Int, factor: Value) -> None:
        factor = self.code.let(factor)
        with self.code.unrolled(tile.shape.thread_columns) as column:
            tile.sums[tile.at(row, column)] = tile.sums[tile.at(row, column)] * factor

    def _alone(self, here: Scope, start: Value, stop: Value) -> Value:
        code, stage = self.code, self.stage
        peak = code.registers("peak", 1, fill=real(LOWEST_FLOAT))
        total, mixed = code.registers("total", 1, fill=0.0), code.registers("mixed", 1, fill=0.0)
        with code.loop(start, stop) as key:
            pair = here.at({self.key: key})
            with code.when(pair.holds(stage.condition)):
                dot = code.registers("dot", 1, fill=0.0)
                with code.loop(0, self.frame.extent(stage.keys.depth)) as depth:
                    term = pair.at({stage.keys.depth: depth})
                    dot[0] = dot[0] + term.number(stage.queries.term) * term.number(stage.keys.term)
                score = code.let(pair.at({}, dot[0]).number(stage.score))
                new_peak = code.let(_larger(peak[0], score))
                decay, weight = code.let(_weight(peak[0], new_peak)), code.let(_weight(score, new_peak))
                peak[0], total[0] = new_peak, total[0] * decay + weight
                mixed[0] = mixed[0] * decay + weight * pair.number(stage.values.term)
        return mixed[0] * _inverse(total[0])
