"""Fetches instructions and carries out LOADs. It queues the rest for the grid and the writer."""

from __future__ import annotations

from amaranth import Cat, Elaboratable, Module, Signal, Value
from amaranth.lib import data
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.memory import Memory

from ragtune.runtime.executors.fpga.image import Hardware
from ragtune.runtime.executors.fpga.isa import BURST_WORDS, FIELDS, OPCODE_BITS, WORD_BYTES, Buffer, Op
from tuner.backends.fpga.rtl.axi import Port, Reader, Registers, Writer
from tuner.backends.fpga.rtl.buffers import LineBuffer


class Sequencer(Elaboratable):  # type: ignore[misc]
    def __init__(self, memory: Port, registers: Port, hardware: Hardware) -> None:
        identity, multiplies = hardware.identity, hardware.architecture == "array"
        # An array without tables is for a part with little logic.
        self._queued = 1 if multiplies and hardware.engines[0].activation else 5
        self._reader, self.writer, self._registers = Reader(memory), Writer(memory), Registers(registers, identity)
        self._instruction = Signal(2 * 64)
        self._load = self._fields(Op.LOAD)
        self._starts_load, self._loading = Signal(), Signal()
        self.multiplications = self._queue(Op.MULTIPLY) if multiplies else None
        self.retires, self.idle, self.accepts = Signal(), Signal(), Signal(init=1)
        """`accepts` is low while the target of a load has no room."""
        self.mode = Signal(data.StructLayout(FIELDS[Op.REQUANTISE]))
        self.word = self._reader.data.payload

    def loads(self, buffer: Buffer, stage: int) -> Value:
        """Whether `word` is for this buffer."""
        return self._loading & self._reader.data.valid & self._names(buffer, stage)

    def feed(self, m: Module, target: LineBuffer, buffer: Buffer, stage: int = 0) -> None:
        m.d.comb += [target.seek.eq(self._starts_load), target.seek_line.eq(self._load.line)]
        m.d.comb += [target.write.eq(self.loads(buffer, stage)), target.word.eq(self.word)]

    def _names(self, buffer: Buffer, stage: int) -> Value:
        return (self._load.buffer == buffer) & (self._load.stage == stage)

    def _fields(self, op: Op) -> data.View:
        layout = data.StructLayout(FIELDS[op])
        return data.View(layout, self._instruction[OPCODE_BITS : OPCODE_BITS + layout.size])

    def _queue(self, op: Op) -> SyncFIFOBuffered:
        return SyncFIFOBuffered(width=sum(FIELDS[op].values()), depth=self._queued)

    def elaborate(self, platform: object) -> Module:
        m, reader, writer, registers, load = Module(), self._reader, self.writer, self._registers, self._load
        m.submodules.reader, m.submodules.writer, m.submodules.registers = reader, writer, registers
        m.submodules.stores = stores = self._queue(Op.STORE)
        m.submodules.fetched = fetched = Memory(shape=64, depth=BURST_WORDS, init=[])
        fill, take = fetched.write_port(), fetched.read_port(domain="comb")
        m.d.comb += [writer.orders.payload.eq(stores.r_data), writer.orders.valid.eq(stores.r_rdy)]
        m.d.comb += [stores.r_en.eq(writer.orders.ready), reader.data.ready.eq(self.accepts)]
        queues = {Op.STORE: stores}
        unfinished, is_unknown, counter, ticket = Signal(5), Signal(), Signal(32), Signal(32)
        if self.multiplications is not None:
            m.submodules.multiplications = queues[Op.MULTIPLY] = self.multiplications
            m.d.sync += unfinished.eq(
                unfinished + (self.multiplications.w_en & self.multiplications.w_rdy) - self.retires
            )
        m.d.comb += [queue.w_data.eq(self._fields(op)) for op, queue in queues.items()]
        is_quiet = (stores.level == 0) & ~writer.busy
        m.d.comb += [self.idle.eq(registers.ticket == registers.finished), fill.data.eq(self.word)]
        m.d.sync += registers.faults.eq(registers.faults | Cat(reader.fault, writer.fault, is_unknown))

        with m.FSM() as machine:
            with m.State("idle"), m.If(~self.idle):
                m.d.sync += [counter.eq(registers.program), ticket.eq(registers.ticket), take.addr.eq(0)]
                m.d.sync += [registers.cycles.eq(0), registers.faults.eq(0)]
                m.next = "fetch"
            with m.State("fetch"):
                m.d.comb += [reader.start.eq(1), reader.address.eq(counter), reader.words.eq(BURST_WORDS)]
                m.d.sync += counter.eq(counter + BURST_WORDS * WORD_BYTES)
                m.next = "fetching"
            with m.State("fetching"):
                m.d.comb += fill.en.eq(reader.data.valid)
                m.d.sync += fill.addr.eq(fill.addr + fill.en)
                with m.If(~reader.busy):
                    m.next = "low word"
            for state, following in (("low word", "high word"), ("high word", "execute")):
                with m.State(state):
                    m.d.sync += [
                        self._instruction.eq(Cat(self._instruction[64:], take.data)),
                        take.addr.eq(take.addr + 1),
                    ]
                    m.next = following
            with m.State("execute"), m.Switch(self._instruction[:OPCODE_BITS]):
                with m.Case(Op.LOAD), m.If(unfinished <= load.pending):
                    m.d.comb += [reader.start.eq(1), reader.address.eq(load.address), reader.words.eq(load.words)]
                    m.d.comb += self._starts_load.eq(1)
                    m.next = "next"
                for op, queue in queues.items():
                    with m.Case(op):
                        m.d.comb += queue.w_en.eq(1)
                        with m.If(queue.w_rdy):
                            m.next = "next"
                with m.Case(Op.REQUANTISE), m.If(is_quiet):
                    m.d.sync += self.mode.eq(self._fields(Op.REQUANTISE))
                    m.next = "next"
                with m.Default():
                    m.d.comb += is_unknown.eq(self._instruction[:OPCODE_BITS] != Op.END)
                    m.next = "end"
            with m.State("next"):
                m.d.comb += self._loading.eq(1)
                with m.If(~reader.busy & (take.addr == 0)):
                    m.next = "fetch"
                with m.Elif(~reader.busy):
                    m.next = "low word"
            with m.State("end"), m.If(is_quiet):
                m.d.sync += registers.finished.eq(ticket)
                m.next = "idle"
        with m.If(~machine.ongoing("idle")):
            m.d.sync += registers.cycles.eq(registers.cycles + 1)
        return m
