"""The two architectures. They have the same ports, registers and instruction format."""

from __future__ import annotations

from amaranth import ClockDomain, Elaboratable, Module, Mux, Signal
from amaranth.back import rtlil
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.stream import Interface

from ragtune.runtime.executors.fpga.image import Engine, Hardware
from ragtune.runtime.executors.fpga.isa import WORD_BYTES, Buffer
from ragtune.runtime.executors.fpga.programs import gate_of
from tuner.backends.fpga.rtl.axi import memory_port, register_port
from tuner.backends.fpga.rtl.buffers import bank_netlist
from tuner.backends.fpga.rtl.grid import Grid
from tuner.backends.fpga.rtl.sequencer import Sequencer


class Accelerator(Elaboratable):  # type: ignore[misc]
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.grids = [Grid(engine) for engine in hardware.engines]
        self.memory, self.registers = memory_port(), register_port()
        self.clock, self.resetn, self.idle = Signal(name="aclk"), Signal(name="aresetn"), Signal(name="idle")

    def elaborate(self, platform: object) -> Module:
        m, hardware = Module(), self._hardware
        m.domains.sync = domain = ClockDomain()
        is_array = hardware.architecture == "array"
        m.submodules.sequencer = sequencer = Sequencer(self.memory, self.registers, hardware)
        m.d.comb += [domain.clk.eq(self.clock), domain.rst.eq(~self.resetn), self.idle.eq(sequencer.idle)]
        grids = self.grids
        for stage, grid in enumerate(grids):
            m.submodules[f"grid{stage}"] = grid
            for buffer, target in grid.buffers():
                sequencer.feed(m, target, buffer, stage)
        m.d.comb += grids[-1].requantiser.wide.eq(sequencer.mode.wide)
        _join(m, grids[-1].requantiser.results, sequencer.writer.data)
        (self._array if is_array else self._dataflow)(m, sequencer, grids)
        return m

    def _array(self, m: Module, sequencer: Sequencer, grids: list[Grid]) -> None:
        """Instructions bring tiles to one grid."""
        (grid,) = grids
        assert sequencer.multiplications is not None
        sequencer.feed(m, grid.inputs, Buffer.INPUTS)
        _join(m, sequencer.multiplications.r_stream, grid.orders)
        m.d.comb += [sequencer.retires.eq(grid.retires), grid.requantiser.gate.eq(sequencer.mode.gate)]

    def _dataflow(self, m: Module, sequencer: Sequencer, grids: list[Grid]) -> None:
        """Rows pass from grid to grid through FIFOs, and each grid keeps its layer's weights."""
        for stage, (grid, engine) in enumerate(zip(grids, self._hardware.engines, strict=True)):
            m.submodules[f"fifo{stage}"] = fifo = SyncFIFOBuffered(width=64, depth=self._hardware.fifo_words + 1)
            if stage:
                _join(m, grids[stage - 1].requantiser.results, fifo.w_stream)
            else:
                m.d.comb += [fifo.w_data.eq(sequencer.word), fifo.w_en.eq(sequencer.loads(Buffer.INPUTS, 0))]
                m.d.comb += sequencer.accepts.eq(fifo.w_rdy | ~fifo.w_en)
            m.d.comb += grid.requantiser.gate.eq(gate_of(engine.activation or "none"))
            _feed_rows(m, fifo.r_stream, grid, engine)


def _feed_rows(m: Module, words: Interface, grid: Grid, engine: Engine) -> None:
    """One row fills half the input buffer while the grid works on the other half."""
    steps = engine.input_lines // 2
    row_words = steps * engine.depth // WORD_BYTES
    arrived, rows, filling, reading = Signal(range(row_words + 1)), Signal(2), Signal(), Signal()
    inputs, order = grid.inputs, grid.orders.payload
    m.d.comb += [words.ready.eq(rows != 2), inputs.write.eq(words.valid & words.ready), inputs.word.eq(words.payload)]
    completes = inputs.write & (arrived == row_words - 1)
    m.d.comb += [inputs.seek.eq(completes & filling), inputs.seek_line.eq(0)]
    m.d.sync += [arrived.eq(Mux(completes, 0, arrived + inputs.write)), filling.eq(filling ^ completes)]
    m.d.sync += [rows.eq(rows + completes - grid.orders.ready), reading.eq(reading ^ grid.orders.ready)]
    m.d.comb += [grid.orders.valid.eq(rows != 0), order.inputs.eq(Mux(reading, steps, 0))]
    m.d.comb += [order.last_step.eq(steps - 1), order.last_block.eq(engine.weight_lines // steps - 1)]


def _join(m: Module, source: Interface, sink: Interface) -> None:
    m.d.comb += [sink.payload.eq(source.payload), sink.valid.eq(source.valid), source.ready.eq(sink.ready)]


def netlist_of(hardware: Hardware) -> str:
    """As RTLIL, which Yosys turns into Verilog."""
    top = Accelerator(hardware)
    ports = [top.clock, top.resetn, top.idle, *top.memory, *top.registers]
    sizes = {buffer.lines for grid in top.grids for buffer in (grid.inputs, *(each for _, each in grid.buffers()))}
    return "".join(
        [rtlil.convert(top, name="accelerator", ports=ports, emit_src=False), *map(bank_netlist, sorted(sizes))]
    )
