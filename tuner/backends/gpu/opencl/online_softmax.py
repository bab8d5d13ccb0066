"""A softmax between two products, with its scores only ever in registers. A block has one tile of queries.

This is the tiling of FlashAttention-2 (Dao, 2023).

for keys in band, by block_columns:
    fill the keys' and the values' panels; start loading the next
    scores = score(queries times keys), masked where the block is not in the band's core
    maximum = max(maximum, scores);  weights = exp(scores - maximum);  rescale = exp(old maximum - maximum)
    denominator = denominator * rescale + sum(weights)
    sums = sums * rescale + weights times values
store value(sums / denominator)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tuner.backends.codegen.tir import Int, Value, compare
from tuner.backends.gpu.edges import Edges, edges_of
from tuner.backends.gpu.opencl.builder import both, call, choose, least, real
from tuner.backends.gpu.opencl.contraction import store_tile
from tuner.backends.gpu.opencl.nodes import BlockDot, BlockSoftmax, SharedLoad
from tuner.backends.gpu.opencl.panel import Panel
from tuner.backends.gpu.opencl.scope import Scope
from tuner.backends.gpu.opencl.tile import BlockTile
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import LOWEST_FLOAT
from tuner.lowering.tiles import Loop, Node, Store, find
from tuner.ops.ir import Read

_LOG2_E = 1 / math.log(2)


def _larger(a: Value, b: Value) -> Value:
    """It drops a NaN, which reaches the result through its own weight."""
    return call("fmaxf", "float32", a, b)


def _weight(score: Value, maximum: Value) -> Value:
    return call("power_of_two", "float32", call("difference", "float32", score, maximum) * real(_LOG2_E))


def _inverse(denominator: Value) -> Value:
    return choose(compare("==", denominator, 0.0), real(0), 1.0 / denominator)


class OnlineSoftmax:
    def __init__(self, scope: Scope, nodes: Sequence[Node]) -> None:
        (softmax,), (self.store,) = find(nodes, BlockSoftmax), find(nodes, Store)
        self.scope, self.code, self.extent, self.stage = scope, scope.code, scope.segment.extent, softmax.stage
        self.scores, self.mixing = find(nodes, BlockDot)
        self.row, self.key, self.column = self.scores.rows.index, self.scores.columns.index, self.mixing.columns.index
        over_keys, *over_depth = find(nodes, Loop)
        self.block, self.holds_queries = over_keys.block, not over_depth
        loads = {load.operand: load for load in find(nodes, SharedLoad)}
        self.queries = Panel(scope, loads[self.scores.rows])
        self.keys = Panel(scope, loads[self.scores.columns])
        self.values = Panel(scope, loads[self.mixing.columns])
        self.weights = Panel(scope, softmax.weights)
        self.exchange = softmax.exchange.start

    def emit(self) -> None:
        code, rows = self.code, self.mixing.tile.thread_rows
        steps = self._steps(0, self.extent(self.key))
        start, stop = code.let(steps.start // self.block * self.block, "start"), steps.stop
        self._fetch(start, stop)
        if self.holds_queries:
            self.queries.fill(self.scope.indices[self.row], 0)
        result = BlockTile(code, self.mixing.tile)
        self.maxima = code.registers("maxima", rows, fill=real(LOWEST_FLOAT))
        self.denominators = code.registers("denominators", rows, fill=0.0)
        """Of this thread's own columns, until the end."""
        with code.loop(start, stop, self.block) as first:
            scores = self._dots(first, stop)
            self._score(scores, first)
            self._weigh(scores, result)
            result.multiply_weights(scores, self.weights, self.values)
            code.barrier()
        result.combine_rows(self.denominators, Value.__add__, self.exchange)
        if self.stage.log_total:
            self._store_logarithms(result, read_of(self.stage.log_total))
        with code.unrolled(rows) as row:
            self._scale(result, row, _inverse(self.denominators[row]))
        alone = (lambda here: self._alone(here, start, stop)) if self.stage.condition else None
        store_tile(self.scope, self.store, self.mixing, result, alone)

    def _store_logarithms(self, tile: BlockTile, element: Read) -> None:
        """Every thread of a row has its denominator, in each block of the values. That of column 0 stores it."""
        code, indices = self.code, self.scope.indices
        with code.when(indices[self.column] + tile.column(0) < 1), code.unrolled(tile.shape.thread_rows) as row:
            here = self.scope.at({self.row: indices[self.row] + tile.row(row)})
            with code.when(here.inside({self.row: tile.shape.rows})):
                here.write(element, None, [self.maxima[row] + call("logf", "float32", self.denominators[row])])

    def _steps(self, start: Int, stop: Int) -> Edges[Value]:
        return edges_of(self.scope, self.stage.condition, self.key, (start, stop), self.row, self.scores.tile.rows)

    def _fetch(self, first: Value, stop: Value) -> None:
        with self.code.when(first < stop):
            self.keys.fetch(first, 0)
            self.values.fetch(self.scope.indices[self.column], first)

    def _dots(self, first: Value, stop: Value) -> BlockTile:
        code, tile = self.code, BlockTile(self.code, self.scores.tile)
        self.values.fill(self.scope.indices[self.column], first)
        if self.holds_queries:
            self.keys.fill(first, 0)
            code.barrier()
            self._fetch(first + self.block, stop)
            tile.multiply(self.queries, self.keys)
            return tile
        with code.loop(0, self.extent(self.stage.keys.depth), self.scores.depth) as depth:
            self.queries.fill(self.scope.indices[self.row], depth)
            self.keys.fill(first, depth)
            code.barrier()
            tile.multiply(self.queries, self.keys)
            code.barrier()
        return tile

    def _score(self, tile: BlockTile, first: Value) -> None:
        code, extent = self.code, self.extent(self.key)

        def cell(row: Int, column: Int) -> Scope:
            query = least(self.scope.indices[self.row] + tile.row(row), self.extent(self.row) - 1)
            key = least(first + tile.column(column), extent - 1)
            return self.scope.at({self.row: query, self.key: key}, tile.sums[tile.at(row, column)])

        with tile.cells() as (row, column):
            tile.sums[tile.at(row, column)] = cell(row, column).number(self.stage.score)
        steps = self._steps(first, least(first + self.block, extent))
        masked = steps.core_stop < first + self.block
        if self.stage.condition:
            masked = (steps.core_start > first) | masked
        with code.when(masked), tile.cells() as (row, column):
            included = both(first + tile.column(column) < extent, cell(row, column).holds(self.stage.condition))
            tile.sums[tile.at(row, column)] = choose(included, tile.sums[tile.at(row, column)], real(-math.inf))

    def _weigh(self, scores: BlockTile, result: BlockTile) -> None:
        code, rows = self.code, scores.shape.thread_rows
        maxima = code.registers("new_maxima", rows)
        with code.unrolled(rows) as row:
            maxima[row] = self.maxima[row]
        with scores.cells() as (row, column):
            maxima[row] = _larger(maxima[row], scores.sums[scores.at(row, column)])
        scores.combine_rows(maxima, _larger, self.exchange)
        with code.unrolled(rows) as row:
            rescale = code.let(_weight(self.maxima[row], maxima[row]), "rescale")
            self.maxima[row], self.denominators[row] = maxima[row], self.denominators[row] * rescale
            self._scale(result, row, rescale)
        with scores.cells() as (row, column):
            at = scores.at(row, column)
            scores.sums[at] = _weight(scores.sums[at], maxima[row])
            self.denominators[row] = self.denominators[row] + scores.sums[at]

    def _scale(self, tile: BlockTile, row: Int, factor: Value) -> None:
        factor = self.code.let(factor)
        with self.code.unrolled(tile.shape.thread_columns) as column:
            tile.sums[tile.at(row, column)] = tile.sums[tile.at(row, column)] * factor

    def _alone(self, here: Scope, start: Value, stop: Value) -> Value:
        code, stage = self.code, self.stage
        maximum = code.registers("maximum", 1, fill=real(LOWEST_FLOAT))
        denominator, mixed = code.registers("denominator", 1, fill=0.0), code.registers("mixed", 1, fill=0.0)
        with code.loop(start, stop) as key:
            pair = here.at({self.key: key})
            with code.when(pair.holds(stage.condition)):
                dot = code.registers("dot", 1, fill=0.0)
                with code.loop(0, self.extent(stage.keys.depth)) as depth:
                    term = pair.at({stage.keys.depth: depth})
                    dot[0] = dot[0] + term.number(stage.queries.term) * term.number(stage.keys.term)
                score = code.let(pair.at({}, dot[0]).number(stage.score))
                new_maximum = code.let(_larger(maximum[0], score))
                rescale, weight = code.let(_weight(maximum[0], new_maximum)), code.let(_weight(score, new_maximum))
                maximum[0], denominator[0] = new_maximum, denominator[0] * rescale + weight
                mixed[0] = mixed[0] * rescale + weight * pair.number(stage.values.term)
        return mixed[0] * _inverse(denominator[0])
