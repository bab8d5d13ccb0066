"""Two contractions with a softmax between them, a block of keys at a time. Scratch does not grow with a length.

Scores are held transposed, a query in each lane. The softmax then needs no work across lanes, the keys are read
as they lie, and the weights are already in the order that the second product broadcasts them in.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tuner.backends.blocks import round_up
from tuner.backends.codegen.tir import Span, Value, compare, select, value_of
from tuner.backends.cpu import dots, vector_math
from tuner.backends.cpu.llvm import least, multiply_add
from tuner.backends.cpu.memory import ScratchAllocator
from tuner.backends.cpu.nodes import PanelsLoad, RegisterTile, RowsLoad, TileDot
from tuner.backends.cpu.products import ProductEmitter
from tuner.backends.cpu.scope import Scope
from tuner.backends.cpu.tile import Panel, Rows, row_tiles
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import LOWEST_FLOAT, SoftmaxContraction
from tuner.lowering.tiles import Loop, Node, Softmax, Store, TiledStage, find
from tuner.ops.ir import Expr


class OnlineSoftmaxEmitter(ProductEmitter):
    """For each block of keys and panel of queries:

    scores[key, query] = tile(keys, panel)
    maximum = max(maximum, scores);  weights = exp(scores - maximum);  rescale = exp(old maximum - maximum)
    denominator = denominator * rescale + sum(weights)
    totals[query, :] = totals * rescale + tile(weights, values)
    """

    def __init__(self, scope: Scope, tiled: TiledStage, allocator: ScratchAllocator) -> None:
        super().__init__(scope, tiled)
        assert isinstance(tiled.stage, SoftmaxContraction)
        self.stage = stage = tiled.stage
        self.query, self.key = stage.queries.index, stage.keys.index
        self.score_dot, self.value_dot = find(tiled.body, TileDot)
        self.width, self.lanes = self.score_dot.tile.width, self.score_dot.tile.lanes
        self.columns, panels = self.loads[stage.values].items, math.ceil(self.loads[stage.queries].items / self.width)
        self.total_stride = round_up(self.columns, self.lanes)
        self.scores = Panel(allocator.take((self.loads[stage.keys].items + 16) * self.width), self.width)
        self.maxima, self.denominators, self.rescales = (allocator.take(n * self.width) for n in (panels, panels, 1))
        self.started = allocator.take(panels)
        self.reserve(allocator, self.loads.values())
        self.totals, self.addends_row = (
            allocator.take((panels + 1) * self.width * self.total_stride),
            panels * self.width,
        )

    def emit_load(self, load: RowsLoad | PanelsLoad) -> None:
        super().emit_load(load)
        if load.operand == self.stage.queries:
            self._start_panel()

    def emit_reduction(self, loop: Loop) -> None:
        needed = self.band(loop.condition, self.value_dot.rows, self.block(self.query))
        with self.code.loop(needed.start, needed.stop, loop.block) as key:
            block = key, self.code.let(least(key + loop.block, needed.stop))
            self.first_keys = key <= needed.start
            self.emit_blocks({loop.index: block}, loop.body)

    def emit_blocks(self, blocks: Mapping[str, Span], body: Sequence[Node]) -> None:
        if self.score_dot not in body:
            super().emit_blocks(blocks, body)
            return
        # A panel of queries skips a block of keys of which its condition leaves none.
        self.needed = self.band(self.stage.condition, self.value_dot.rows, blocks[self.query])
        with self.code.when(compare("<", self.needed.start, self.needed.stop)):
            super().emit_blocks(blocks, body)

    def emit_operation(self, node: Node) -> None:
        if isinstance(node, Softmax):
            first, stop = self.block(self.query)
            with self.code.loop(first, stop, self.lanes) as row:
                weigh = self._weigh if self.stage.normalised else self._weigh_plainly
                weigh((row, self.code.let(least(row + self.lanes, stop))), self.code.let(row - first))
        elif isinstance(node, Store):
            self._finish(node)
        elif node is self.score_dot:
            self.each_width(self.score_dot, self.block(self.query)[0], self._score)
        else:
            self._add_values()

    def _start_panel(self) -> None:
        code, place = self.code, self.block(self.query)[0] - self.block(self.query, 0)[0]
        code.store(self.started + place // self.width, 0.0)
        for lane in range(0, self.width, self.lanes):
            # Not -inf, so that a row whose scores all are has weights of 0 and not NaN.
            code.store(self.maxima + (place + lane), value_of(LOWEST_FLOAT, lanes=self.lanes))
            code.store(self.denominators + (place + lane), value_of(0.0, lanes=self.lanes))

    def _score(self, tile: RegisterTile) -> None:
        code, dot, stage, first = self.code, self.score_dot, self.stage, self.block(self.query)[0]
        with row_tiles(code, (self.needed.start, self.needed.stop), tile) as (span, _):
            if dot.prefetch:
                # One panel does the fetching. Under a condition it is the last, which tends to need the most keys.
                start, stop = self.block(self.query, 0)
                with code.when(
                    compare(">=", first + self.width, stop) if stage.condition else compare("<=", first, start)
                ):
                    terms = (stage.keys.term, stage.keys.depth), (stage.values.term, stage.values.index)
                    self._prefetch(span, self.key, *terms)
            place = code.let(span[0] - self.block(self.key)[0])
            result = Panel(self.scores.first + place * self.width, self.width)
            keys, queries = self.rows.from_row(place), self.panel(dot.columns, first)
            self.multiply(tile, span, keys, queries, self.words(dot, span), result)

    def _weigh(self, rows: Span, lane: Value) -> None:
        """Turn one vector of queries' scores into weights, in place."""
        code, stage, lanes, isa = self.code, self.stage, self.lanes, self.scope.segment.plan.isa
        packing, keys = self.value_dot.tile.kernel.packing, self.block(self.key)
        steps = self.band(stage.condition, self.value_dot.rows, rows).in_words(code, keys[0], packing.depth)
        scope = self.scope.across(self.query, rows[0], lanes, rows[1] - rows[0])
        scores, place = code.pin(self.scores.first + lane), rows[0] - self.block(self.query, 0)[0]
        old_maximum = code.load(self.maxima + place, lanes)
        maximum = code.variable(old_maximum)

        def transform(word: Value, edge: bool) -> None:
            for extra in range(packing.depth):
                step = code.let(word * packing.depth + extra)
                key, pointer = code.let(keys[0] + step), scores + step * self.width
                inner = scope.at({self.key: least(key, keys[1] - 1) if edge and extra else key})
                score = inner.with_total(code.load(pointer, lanes)).number(stage.score)
                if edge and stage.condition:
                    score = select(inner.test(stage.condition), score, -math.inf)
                score = code.let(select(key < keys[1], score, -math.inf) if edge and extra else score)
                code.store(pointer, score)
                # A NaN is passed over here. It reaches the row's result through its weight.
                maximum.set(select(score > maximum.get(), score, maximum.get()))

        with code.loop(steps.core_start, steps.core_stop) as word:
            transform(word, False)
        if stage.condition or packing.depth > 1:
            with steps.edges(code) as word:
                transform(word, True)

        new_maximum, added = maximum.get(), code.variable(0.0, lanes)
        with code.loop(steps.start, steps.stop) as word:
            pointers = [scores + (word * packing.depth + n) * self.width for n in range(packing.depth)]
            weights = [vector_math.exp(code, isa, code.load(pointer, lanes) - new_maximum) for pointer in pointers]
            added.set(added.get() + sum(weights[1:], weights[0]))
            code.store(scores + word * self.width, dots.interleaved_words(code, packing, weights))
        rescale, denominator = vector_math.exp(code, isa, old_maximum - new_maximum), self.denominators + place
        code.store(self.rescales + lane, rescale)
        code.store(self.maxima + place, new_maximum)
        code.store(denominator, multiply_add(code.load(denominator, lanes), rescale, added.get()))

    def _weigh_plainly(self, rows: Span, lane: Value) -> None:
        """With no softmax the scores are the weights, and the rescale and the denominator are 1."""
        code, stage, lanes = self.code, self.stage, self.lanes
        packing, keys = self.value_dot.tile.kernel.packing, self.block(self.key)
        steps = self.band(stage.condition, self.value_dot.rows, rows).in_words(code, keys[0], packing.depth)
        scope, scores = self.scope.across(self.query, rows[0], lanes, rows[1] - rows[0]), self.scores.first + lane
        with code.loop(steps.start, steps.stop) as word:
            weights = []
            for extra in range(packing.depth):
                step = code.let(word * packing.depth + extra)
                inner = scope.at({self.key: code.let(least(keys[0] + step, keys[1] - 1))})
                weight = inner.with_total(code.load(scores + step * self.width, lanes)).number(stage.score)
                weights.append(select(keys[0] + step < keys[1], weight, 0.0) if extra else weight)
            code.store(scores + word * self.width, dots.interleaved_words(code, packing, weights))
        code.store(self.rescales + lane, value_of(1.0, lanes=lanes))
        code.store(self.denominators + (rows[0] - self.block(self.query, 0)[0]), value_of(1.0, lanes=lanes))

    def _add_values(self) -> None:
        code, rows = self.code, self.block(self.query)
        place = code.let(rows[0] - self.block(self.query, 0)[0])
        flag, totals = self.started + place // self.width, code.pin(self.totals + place * self.total_stride)
        started = code.load(flag) > 0.0
        code.store(flag, 1.0)
        # The first block's sums are the totals. Later ones go beside them, and are then folded in.
        sums = code.pin(self.totals + select(started, self.addends_row, place) * self.total_stride)
        tile = self.value_dot.tile
        with code.loop(0, self.columns, tile.width) as column, row_tiles(code, rows, tile) as (span, _):
            self._value_tile(span, column, Panel(sums, self.total_stride))
        with code.when(started), code.loop(0, rows[1] - rows[0]) as row:
            rescale = code.load(self.rescales + row)
            with code.loop(0, self.total_stride, self.lanes) as column:
                old, new = (p + (row * self.total_stride + column) for p in (totals, sums))
                code.store(old, multiply_add(code.load(old, self.lanes), rescale, code.load(new, self.lanes)))

    def _value_tile(self, span: Span, column: Value, sums: Panel) -> None:
        code, dot, stage = self.code, self.value_dot, self.stage
        if dot.prefetch:
            with code.when(self.first_keys & (column < 1)):
                terms = (stage.queries.term, stage.queries.depth), (read_of(stage.target), stage.values.index)
                self._prefetch(span, self.query, *terms)
        row = code.let(span[0] - self.block(self.query)[0])
        weights, values = Rows(self.scores.first + row, 1, self.width), self.panel(dot.columns, column)
        result, words = Panel(sums.first + (row * sums.stride + column), sums.stride), self.words(dot, span)
        self.each_width(dot, column, lambda tile: self.multiply(tile, span, weights, values, words, result))

    def _prefetch(self, rows: Span, index: str, *terms: tuple[Expr, str]) -> None:
        """Fetch the same rows for the next turn of the outer loop, or after its last turn for the next segment.

        Heads lie side by side, so one head's rows are short and far apart, and the CPU cannot guess them.
        """
        code, scope = self.code, self.scope
        outer = [loop.index for loop in find(self.tiled.body, Loop) if loop.block == 1][-1]
        following = code.let(value_of(scope.indices[outer] + 1))
        wraps = following >= scope.segment.extent(outer)
        scope = scope.at({outer: code.let(select(wraps, 0, following))})
        shift = code.let(select(wraps, scope.segment.extent(index), 0))
        with code.loop(rows[0] + shift, rows[1] + shift) as row:
            for term, along in terms:
                scope.at({index: row}).prefetch(term, along, (0, scope.segment.extent(along)))

    def _finish(self, store: Store) -> None:
        code, lanes, rows, index = self.code, self.lanes, self.block(self.query), self.stage.values.index
        if self.stage.log_total:
            with code.loop(*rows, lanes) as row:
                maxima, denominators = (
                    code.load(each + (row - rows[0]), lanes) for each in (self.maxima, self.denominators)
                )
                logarithms = maxima + vector_math.log(code, denominators)
                self.scope.across(self.query, row, lanes, rows[1] - row).write(self.stage.log_total, logarithms)
        with code.loop(*rows) as row:
            place = row - rows[0]
            denominator = code.load(self.denominators + place)
            scale, empty = code.let(1.0 / denominator), compare("==", denominator, 0.0)
            with code.loop(0, self.columns, lanes) as column:
                total = select(empty, 0.0, code.load(self.totals + (place * self.total_stride + column), lanes) * scale)
                count = self.scope.remaining(index, lanes, self.columns - column)
                scope = self.scope.at({self.query: row}).across(index, column, lanes, count).with_total(total)
                scope.write(store.target, scope.number(store.value))
