"""A softmax between two products, with its scores only ever in registers. A block has one tile of queries.

This is the tiling of FlashAttention-2 (Dao, 2023).

for keys in band, by block_columns:
    scores = score(queries times keys), masked where the block is not in the band's core
    maximum = max(maximum, scores);  weights = exp(scores - maximum);  rescale = exp(old maximum - maximum)
    denominator = denominator * rescale + sum(weights)
    total = total * rescale + weights times values
store value(total / denominator)
"""

from __future__ import annotations

import math

from tuner.backends.gpu.cuda.contraction import STEPS_ALONE, empty_sums, multiplied, rows_alone
from tuner.backends.gpu.cuda.nodes import Kernel, TileDot
from tuner.backends.gpu.cuda.scope import Scope
from tuner.backends.gpu.cuda.splitting import PartialSoftmax
from tuner.backends.gpu.cuda.values import Value, both, call, compare, greatest, least, select
from tuner.backends.gpu.edges import edges_of
from tuner.lowering.algebra import factors_of
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import LOWEST_FLOAT, TOTAL
from tuner.lowering.tiles import Loop, Softmax, Store, find
from tuner.ops.ir import Apply, Expr, Number

_LOG2_E = 1 / math.log(2)
_MILD = (2.0**-20, 2.0**20)


def _scale_of(score: Expr) -> float | None:
    """Its factor, if the score is the product times a positive constant. That can wait until the exponential."""
    factors, scale = factors_of(score), 1.0
    for factor in factors:
        match factor:
            case Number(value=value):
                scale *= value
            case Apply(op="/", args=(Number(value=dividend), Number(value=divisor))) if divisor:
                scale *= dividend / divisor
            case _ if factor != TOTAL:
                return None
    return scale if factors.count(TOTAL) == 1 and _MILD[0] < scale < _MILD[1] else None


class OnlineSoftmax:
    def __init__(self, piece: Scope, kernel: Kernel) -> None:
        (softmax,), (self.store,) = find(kernel.body, Softmax), find(kernel.body, Store)
        self.piece, self.code, self.stage = piece, piece.code, softmax.stage
        self.scores, self.mixing = find(kernel.body, TileDot)
        self.row, self.key, self.column = self.scores.rows.index, self.scores.columns.index, self.mixing.columns.index
        self.over_keys, *over_depth = find(kernel.body, Loop)
        self.holds_queries, self.depth, self.dtype = not over_depth, self.stage.keys.depth, self.mixing.arithmetic.dtype
        scale = None if kernel.part else _scale_of(self.stage.score)
        self.score, self.scale = (TOTAL, scale) if scale else (self.stage.score, 1.0)
        self.span = piece.span(self.over_keys, self.row, self.scores.height, kernel.part and kernel.part[0])

    def emit(self) -> None:
        code, height, block = self.code, self.scores.height, self.over_keys.block
        rows, columns = self.piece.over(self.row, height, 0), self.piece.over(self.column, self.mixing.width, 1)
        queries = self._queries(rows, 0) if self.holds_queries else None
        maxima = code.variable("maxima", LOWEST_FLOAT, (height,))
        denominators, total = code.variable("denominators", 0.0, (height,)), empty_sums(rows, self.mixing)
        with code.loop(*self.span, block) as first:
            scores = self._masked(rows.over(self.key, block, 1, first), self._dots(rows, queries, first), first)
            # The maximum drops a NaN, which reaches the result through its own weight.
            highest = code.let(greatest(maxima, scores.reduced("max", 1)), "highest")
            rescale = code.let(self._weight(maxima, highest), "rescale")
            weights = code.let(self._weight(scores, highest.along(0, 2)), "weights")
            code.assign(maxima, highest)
            code.assign(denominators, call("fma", denominators, rescale, weights.reduced("sum", 1)))
            keys = columns.over(self.key, block, 0, first)
            values = keys.operand(self.stage.values.term, self.column, self.key, self.dtype)
            code.assign(total, multiplied(self.mixing, weights.cast(self.dtype), values, total * rescale.along(0, 2)))
        tile = rows.over(self.column, self.mixing.width, 1)
        self._finish(tile, total, maxima.along(0, 2), denominators.along(0, 2))
        if self.stage.condition:
            with rows_alone(self.piece, tile, self.mixing, total) as one:
                self._alone(one)

    def _weight(self, score: Value, maximum: Value) -> Value:
        """The difference comes first, so that it is exact for the largest score, however large that is."""
        return call("exp2", (score - maximum) * (self.scale * _LOG2_E))

    def _queries(self, rows: Scope, depth: Value | int) -> Value:
        here = rows.over(self.depth, self.scores.depth, 1, depth)
        return here.operand(self.stage.queries.term, self.row, self.depth, self.dtype)

    def _dots(self, rows: Scope, queries: Value | None, first: Value) -> Value:
        code, dot, sums = self.code, self.scores, empty_sums(rows, self.scores)
        keys = self.piece.over(self.key, dot.width, 1, first)

        def add(left: Value, depth: Value | int) -> None:
            here = keys.over(self.depth, dot.depth, 0, depth)
            code.assign(
                sums, multiplied(dot, left, here.operand(dot.columns.term, self.key, self.depth, self.dtype), sums)
            )

        if queries is not None:
            add(queries, 0)
            return sums
        with code.loop(0, rows.segment.extent(self.depth), dot.depth) as depth:
            add(self._queries(rows, depth), depth)
        return sums

    def _masked(self, tile: Scope, dots: Value, first: Value) -> Value:
        code, condition, stop = self.code, self.stage.condition, first + self.over_keys.block
        scores = code.variable("scores", tile.with_total(dots).number(self.score), dots.shape)
        if condition is None:
            return code.let(select(tile.inside([self.key]), scores, -math.inf), "scores")
        offered = first, least(stop, tile.segment.extent(self.key))
        steps = edges_of(self.piece, condition, self.key, offered, self.row, self.scores.height)
        with code.when((steps.core_start > first) | (steps.core_stop < stop)):
            code.assign(scores, select(both(tile.inside([self.key]), tile.at({}).test(condition)), scores, -math.inf))
        return scores

    def _finish(self, tile: Scope, total: Value, maxima: Value, denominators: Value) -> None:
        stage = self.stage
        if isinstance(stage, PartialSoftmax):
            tile.at({}).write(read_of(stage.maxima), maxima)
            tile.at({}).write(read_of(stage.denominators), denominators)
        else:
            total = total * select(compare("==", denominators, 0.0), 0.0, 1.0 / denominators)
        if stage.log_total:  # Each block of the values has the denominators. The first stores them.
            with self.code.when(compare("==", self.piece.indices[self.column], 0)):
                logarithms = select(denominators > 0.0, maxima * self.scale, 0.0) + call("log", denominators)
                tile.at({}).write(read_of(stage.log_total), logarithms)
        tile.with_total(total).store(self.store)

    def _alone(self, one: Scope) -> None:
        """For one query, with the keys down the tile."""
        code, stage = self.code, self.stage
        maximum, denominator = code.variable("maximum", LOWEST_FLOAT), code.variable("denominator", 0.0)
        total = code.variable("total", 0.0, (1, self.mixing.width))
        with code.loop(*self.span, STEPS_ALONE) as first:
            keys, dots = one.over(self.key, STEPS_ALONE, 0, first), code.variable("dots", 0.0, (STEPS_ALONE, 1))
            with code.loop(0, one.segment.extent(self.depth), self.scores.depth) as depth:
                here = keys.over(self.depth, self.scores.depth, 1, depth)
                terms = here.number(stage.queries.term) * here.number(stage.keys.term)
                terms = select(here.inside([self.depth]), terms, 0.0).spread((STEPS_ALONE, self.scores.depth))
                code.assign(dots, dots + terms.reduced("sum", 1, keep=True))
            included = both(keys.inside([self.key]), keys.holds(stage.condition))
            scores = code.let(select(included, keys.with_total(dots).number(self.score), -math.inf), "scores")
            highest = code.let(greatest(maximum, scores.reduced("max")), "highest")
            rescale, weights = code.let(self._weight(maximum, highest)), code.let(self._weight(scores, highest))
            terms = select(included, weights * keys.number(stage.values.term), 0.0)
            code.assign(maximum, highest)
            code.assign(denominator, denominator * rescale + weights.reduced("sum"))
            code.assign(total, total * rescale + terms.reduced("sum", 0, keep=True))
        self._finish(one, total, maximum, denominator)
