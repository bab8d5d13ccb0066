"""From sums to words of results. `ragtune.runtime.executors.fpga.arithmetic` is the same arithmetic in NumPy."""

from __future__ import annotations

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream

from ragtune.runtime.executors.fpga.arithmetic import GATE_BITS, TABLE_ENTRIES, has_table, largest
from ragtune.runtime.executors.fpga.image import Engine
from ragtune.runtime.executors.fpga.isa import CHANNEL_FIELDS, Gate
from tuner.backends.fpga.rtl.buffers import LineBuffer, Pipeline

_GATE_CYCLES = 7


class Requantiser(Elaboratable):  # type: ignore[misc]
    """Takes `lanes` sums in each cycle in which `moves` is high, with the line of their parameters."""

    def __init__(self, engine: Engine) -> None:
        self._lanes = engine.lanes
        self.parameters = LineBuffer(engine.lanes * len(CHANNEL_FIELDS), engine.parameter_lines)
        has_tables = engine.activation is None or has_table(engine.activation)
        self.tables = [LineBuffer(1, TABLE_ENTRIES // 4) for _ in range(engine.lanes * has_tables)]
        self.sums = [Signal(signed(32), name=f"sum{lane}") for lane in range(engine.lanes)]
        self.valid, self.moves, self.gate, self.wide = Signal(), Signal(), Signal(2), Signal()
        self.results = stream.Signature(64).create()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.parameters = self.parameters
        m.d.comb += [self.moves.eq(self.results.ready), self.parameters.read.eq(self.moves)]
        pipeline, gating = Pipeline(m, self.moves), _GATE_CYCLES if self.tables else 1
        later, results = pipeline.later, []
        for lane, sum_ in enumerate(self.sums):
            words = self.parameters.words[2 * lane : 2 * lane + 2]
            scaling, lookup = (_fields(fields, word) for fields, word in zip(CHANNEL_FIELDS, words, strict=True))
            total = later((later(sum_) + scaling.bias)[:32].as_signed())
            if self.tables:
                m.submodules[f"table{lane}"] = table = self.tables[lane]
                gated = self._gated(m, pipeline, table, total, lookup)
            else:
                gated = later(Mux((self.gate == Gate.SIGN) & total[-1], 0, total))
            product = later(gated * later(scaling.multiplier, 1 + gating))
            halves = later(product >> later((scaling.shift - 1)[:6], 2 + gating))
            rounded = later((_saturated(halves, 18) + 1).shift_right(1))
            results.append(later(Mux(self.wide, _clipped(rounded, 16), _clipped(rounded, 8))))
        self._pack(m, results, later(self.valid, 6 + gating, resets=True))
        return m

    def _gated(self, m: Module, pipeline: Pipeline, table: LineBuffer, total: Value, lookup: data.View) -> Value:
        later, bits, one = pipeline.later, TABLE_ENTRIES.bit_length() - 1, Const(1 << GATE_BITS)
        scaled = later(later(total * later(lookup.gate_multiplier)) >> later(lookup.gate_shift, 2))
        place = later((_saturated(scaled, bits) + TABLE_ENTRIES // 2)[:bits])
        m.d.comb += [table.line.eq(place[2:]), table.read.eq(self.moves)]
        entry, total = table.words[0].word_select(later(place[:2]), 16), later(total, 4)
        gate = later(Mux(self.gate == Gate.TABLE, entry, Mux((self.gate == Gate.SIGN) & total[-1], 0, one)))
        product = later(later(total) * gate)
        return later((product.shift_right(GATE_BITS - 1) + 1)[1:33].as_signed())

    def _pack(self, m: Module, results: list[Value], valid: Value) -> None:
        word, filled, full = Signal(64), Signal(3), Signal()
        with m.If(self.moves):
            m.d.sync += full.eq(0)
            for size in (1, 2):
                with m.If(valid & (self.wide == size - 1)):
                    m.d.sync += word.eq(Cat(word, *(result[: 8 * size] for result in results))[-64:])
                    m.d.sync += Cat(filled, full).eq(filled + size * self._lanes)
        m.d.comb += [self.results.payload.eq(word), self.results.valid.eq(full)]


def _fields(fields: dict[str, int], word: Value) -> data.View:
    layout = data.StructLayout(fields)
    return data.View(layout, word[: layout.size])


def _saturated(value: Value, bits: int) -> Value:
    top = value[bits - 1 :]
    return Mux(top.all() | ~top.any(), value[:bits], Cat((~value[-1]).replicate(bits - 1), value[-1])).as_signed()


def _clipped(value: Value, bits: int) -> Value:
    limit = largest(bits)
    return Mux(value > limit, limit, Mux(value < -limit, -limit, value))[:16]
