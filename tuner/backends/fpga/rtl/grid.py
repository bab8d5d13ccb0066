"""The grid of multipliers, with its buffers and its requantiser. The array has one, and a dataflow stage is one."""

from __future__ import annotations

from collections.abc import Sequence

from amaranth import Elaboratable, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream

from ragtune.runtime.executors.fpga.image import Engine
from ragtune.runtime.executors.fpga.isa import FIELDS, WORD_BYTES, Buffer, Op
from tuner.backends.fpga.rtl.buffers import LineBuffer, Pipeline
from tuner.backends.fpga.rtl.requantiser import Requantiser

_SUM_CYCLES = 4
"""Reading, multiplying, and two levels of adding."""


class Grid(Elaboratable):  # type: ignore[misc]
    """Carries out MULTIPLY orders, with no gap between them.

    for row in rows:
        for block in blocks:
            for step in steps:                                  # a cycle
                sums[:columns] += weights[block, step] @ inputs[row, step]
            hand the sums to the requantiser, which drains them during the next block
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, words = engine, engine.depth // WORD_BYTES
        self.inputs = LineBuffer(words, engine.input_lines)
        self.weights = LineBuffer(words * engine.columns, engine.weight_lines)
        self.requantiser = Requantiser(engine)
        self.orders = stream.Signature(data.StructLayout(FIELDS[Op.MULTIPLY])).create()
        self.retires = Signal()
        """An order has read the last of its operands."""

    def buffers(self) -> list[tuple[Buffer, LineBuffer]]:
        loaded = [(Buffer.WEIGHTS, self.weights), (Buffer.PARAMETERS, self.requantiser.parameters)]
        return [*loaded, *((Buffer.TABLE, table) for table in self.requantiser.tables)]

    def elaborate(self, platform: object) -> Module:
        m, order, moves = Module(), self.orders.payload, Signal()
        m.submodules.inputs, m.submodules.weights, m.submodules.requantiser = (
            self.inputs,
            self.weights,
            self.requantiser,
        )
        step, block, row = Signal(16), Signal(16), Signal(16)
        row_line, weight_line = Signal.like(self.inputs.line), Signal.like(self.weights.line)
        parameter_line = Signal.like(self.requantiser.parameters.line)
        ends_block = step == order.last_step
        ends_row = ends_block & (block == order.last_block)
        ends_order = ends_row & (row == order.last_row)

        m.d.comb += [self.inputs.line.eq(order.inputs + row_line + step), self.inputs.read.eq(moves)]
        m.d.comb += [self.weights.line.eq(order.weights + weight_line), self.weights.read.eq(moves)]
        with m.If(moves & self.orders.valid):
            m.d.sync += [step.eq(step + 1), weight_line.eq(weight_line + 1)]
            with m.If(ends_block):
                m.d.sync += [step.eq(0), block.eq(block + 1)]
                m.d.sync += parameter_line.eq(parameter_line + self._engine.columns // self._engine.lanes)
            with m.If(ends_row):
                m.d.sync += [block.eq(0), weight_line.eq(0), parameter_line.eq(0)]
                m.d.sync += [row.eq(row + 1), row_line.eq(row_line + step + 1)]
            with m.If(ends_order):
                m.d.sync += [row.eq(0), row_line.eq(0)]
                m.d.comb += self.orders.ready.eq(1)

        pipeline = Pipeline(m, moves)
        later, valid = pipeline.later, self.orders.valid
        sums = self._sums(m, pipeline, moves, later(step == 0, _SUM_CYCLES))
        ready = later(valid & ends_block, _SUM_CYCLES + 1, resets=True)
        line = later((order.parameters + parameter_line)[: len(parameter_line)], _SUM_CYCLES + 1)
        m.d.comb += moves.eq(self._drain(m, sums, ready, line, later(ends_order, _SUM_CYCLES + 1)) | ~ready)
        return m

    def _sums(self, m: Module, pipeline: Pipeline, moves: Value, restarts: Value) -> list[Signal]:
        later, depth, sums = pipeline.later, self._engine.depth, []
        inputs, weights = _bytes(self.inputs.words), _bytes(self.weights.words)
        for column in range(self._engine.columns):
            products = [later(x * weight) for x, weight in zip(inputs, weights[column * depth :], strict=False)]
            quarters = [later(_tree(products[at : at + 4])) for at in range(0, depth, 4)]
            total, addend = Signal(signed(32), name=f"sum{column}", reset_less=True), later(_tree(quarters))
            with m.If(moves):
                m.d.sync += total.eq(Mux(restarts, 0, total) + addend)
            sums.append(total)
        return sums

    def _drain(self, m: Module, sums: Sequence[Value], ready: Value, line: Value, is_last: Value) -> Value:
        """Returns whether it can take a block's sums in this cycle."""
        requantiser, lanes = self.requantiser, self._engine.lanes
        held = [Signal(signed(32), name=f"held{column}", reset_less=True) for column in range(len(sums))]
        left, held_last, is_free = Signal(range(len(sums) // lanes + 1)), Signal(), Signal()
        empties = (left == 1) & requantiser.moves
        m.d.comb += [is_free.eq((left == 0) | empties), self.retires.eq(empties & held_last)]
        m.d.comb += [requantiser.valid.eq(left != 0), *(to.eq(held[at]) for at, to in enumerate(requantiser.sums))]
        with m.If(ready & is_free):
            m.d.sync += [to.eq(value) for to, value in zip(held, sums, strict=True)]
            m.d.sync += [left.eq(len(sums) // lanes), held_last.eq(is_last), requantiser.parameters.line.eq(line)]
        with m.Elif(requantiser.moves & requantiser.valid):
            m.d.sync += [to.eq(value) for to, value in zip(held, held[lanes:], strict=False)]
            m.d.sync += [left.eq(left - 1), requantiser.parameters.line.eq(requantiser.parameters.line + 1)]
        return is_free


def _bytes(words: Sequence[Value]) -> list[Value]:
    return [word.word_select(at, 8).as_signed() for word in words for at in range(WORD_BYTES)]


def _tree(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _tree(values[:half]) + _tree(values[half:]) if half else values[0]
