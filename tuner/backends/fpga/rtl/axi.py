"""The bus: an AXI4 master that reads and writes memory in bursts, and an AXI4-Lite slave for the registers."""

from __future__ import annotations

from collections.abc import Iterator

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.fifo import SyncFIFOBuffered

from ragtune.runtime.executors.fpga.isa import BURST_WORDS, FIELDS, WORD_BYTES, Op, Register

_ADDRESS = {"addr": 32, "len": 8, "size": 3, "burst": 2, "cache": 4, "prot": 3, "valid": 1}
_INCREMENTING, _BUFFERABLE = 1, 3
_MOST_WRITES = 15


class Port:
    """Named wires, by the specification's names, which vendors' tools recognise."""

    def __init__(self, prefix: str, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        self.inputs = {name: Signal(width, name=f"{prefix}_{name}") for name, width in inputs.items()}
        self.outputs = {name: Signal(width, name=f"{prefix}_{name}") for name, width in outputs.items()}

    def __getattr__(self, name: str) -> Signal:
        return (self.inputs | self.outputs)[name]

    def __iter__(self) -> Iterator[Signal]:
        return iter([*self.inputs.values(), *self.outputs.values()])


def memory_port() -> Port:
    inputs = {"arready": 1, "rdata": 64, "rresp": 2, "rlast": 1, "rvalid": 1, "awready": 1, "wready": 1}
    outputs = {channel + name: width for channel in ("ar", "aw") for name, width in _ADDRESS.items()}
    outputs |= {"rready": 1, "wdata": 64, "wstrb": 8, "wlast": 1, "wvalid": 1, "bready": 1}
    return Port("m_axi", inputs | {"bresp": 2, "bvalid": 1}, outputs)


def register_port() -> Port:
    inputs = {"awaddr": 5, "awvalid": 1, "wdata": 32, "wstrb": 4, "wvalid": 1, "bready": 1}
    outputs = {"awready": 1, "wready": 1, "bresp": 2, "bvalid": 1, "arready": 1, "rdata": 32, "rresp": 2, "rvalid": 1}
    return Port("s_axi", inputs | {"araddr": 5, "arvalid": 1, "rready": 1}, outputs)


def _burst(m: Module, bus: Port, channel: str, word: Value, left: Value) -> Signal:
    """The words of the next burst. It ends at a multiple of the longest, so it never crosses 4 KiB."""
    for name, value in {"size": WORD_BYTES.bit_length() - 1, "burst": _INCREMENTING, "cache": _BUFFERABLE}.items():
        m.d.comb += bus.outputs[channel + name].eq(value)
    m.d.comb += bus.outputs[f"{channel}prot"].eq(0)
    room, words = Signal(range(BURST_WORDS + 1)), Signal(range(BURST_WORDS + 1))
    m.d.comb += room.eq(BURST_WORDS - word[: BURST_WORDS.bit_length() - 1])
    m.d.comb += words.eq(Mux(left < room, left, room))
    return words


class Reader(Elaboratable):  # type: ignore[misc]
    """On `start`, asks for `words` words from `address`, without waiting for the answers."""

    def __init__(self, bus: Port) -> None:
        self._bus = bus
        self.start, self.address, self.words = Signal(), Signal(32), Signal(FIELDS[Op.LOAD]["words"])
        self.busy, self.fault = Signal(), Signal()
        self.data = stream.Signature(64).create()

    def elaborate(self, platform: object) -> Module:
        m, bus = Module(), self._bus
        word, unasked, awaited = Signal(29), Signal.like(self.words), Signal.like(self.words)
        burst = _burst(m, bus, "ar", word, unasked)
        with m.If(~bus.arvalid | bus.arready):
            m.d.sync += [bus.arvalid.eq(unasked != 0), bus.araddr.eq(word << 3), bus.arlen.eq(burst - 1)]
            m.d.sync += [word.eq(word + burst), unasked.eq(unasked - burst)]
        m.d.comb += [self.data.payload.eq(bus.rdata), self.data.valid.eq(bus.rvalid), bus.rready.eq(self.data.ready)]
        m.d.comb += self.fault.eq(bus.rvalid & bus.rresp[1])
        with m.If(bus.rvalid & bus.rready):
            m.d.sync += [awaited.eq(awaited - 1), self.busy.eq(awaited != 1)]
        with m.If(self.start):
            m.d.sync += [word.eq(self.address >> 3), unasked.eq(self.words), awaited.eq(self.words)]
            m.d.sync += self.busy.eq(self.words != 0)
        return m


class Writer(Elaboratable):  # type: ignore[misc]
    """Writes a stream to the rectangles that STORE instructions name. A burst starts once all its words are here."""

    def __init__(self, bus: Port) -> None:
        self._bus = bus
        self.orders = stream.Signature(data.StructLayout(FIELDS[Op.STORE])).create()
        self._queue = SyncFIFOBuffered(width=64, depth=2 * BURST_WORDS + 1)
        self.data = self._queue.w_stream
        self.busy, self.fault = Signal(), Signal()

    def elaborate(self, platform: object) -> Module:
        m, bus, order = Module(), self._bus, self.orders.payload
        m.submodules.queue = queue = self._queue
        word, row_start, active = Signal(29), Signal(29), Signal()
        left, row = Signal.like(order.words), Signal.like(order.last_row)
        beats, unanswered = Signal(range(BURST_WORDS + 1)), Signal(range(_MOST_WRITES + 1))
        burst, starts = _burst(m, bus, "aw", word, left), Signal()

        m.d.comb += [bus.wvalid.eq((beats != 0) & queue.r_rdy), bus.wdata.eq(queue.r_data), bus.wlast.eq(beats == 1)]
        m.d.comb += [bus.wstrb.eq(0xFF), queue.r_en.eq(bus.wvalid & bus.wready), bus.bready.eq(1)]
        m.d.comb += [self.busy.eq(active | (unanswered != 0)), self.fault.eq(bus.bvalid & bus.bresp[1])]
        m.d.sync += [beats.eq(beats - queue.r_en), unanswered.eq(unanswered + starts - bus.bvalid)]
        with m.If(bus.awready):
            m.d.sync += bus.awvalid.eq(0)

        with m.If(~active):
            m.d.sync += [active.eq(self.orders.valid), left.eq(order.words), row.eq(0)]
            m.d.sync += [word.eq(order.address >> 3), row_start.eq(order.address >> 3)]
        with m.Elif(left == 0):
            following = row_start + order.stride
            m.d.sync += [left.eq(order.words), row.eq(row + 1), word.eq(following), row_start.eq(following)]
            m.d.comb += self.orders.ready.eq(row == order.last_row)
            m.d.sync += active.eq(~self.orders.ready)
        with m.Elif((beats == 0) & ~bus.awvalid & (queue.level >= burst) & (unanswered != _MOST_WRITES)):
            m.d.comb += starts.eq(1)
            m.d.sync += [bus.awvalid.eq(1), bus.awaddr.eq(word << 3), bus.awlen.eq(burst - 1), beats.eq(burst)]
            m.d.sync += [word.eq(word + burst), left.eq(left - burst)]
        return m


class Registers(Elaboratable):  # type: ignore[misc]
    def __init__(self, bus: Port, identity: int) -> None:
        self._bus, self._identity = bus, identity
        self.program, self.ticket, self.finished = Signal(32), Signal(32), Signal(32)
        self.cycles, self.faults = Signal(48), Signal(3)

    def elaborate(self, platform: object) -> Module:
        m, bus = Module(), self._bus
        m.d.sync += bus.awready.eq(bus.awvalid & bus.wvalid & ~bus.bvalid & ~bus.awready)
        m.d.comb += [bus.wready.eq(bus.awready), bus.arready.eq(~bus.rvalid), bus.bresp.eq(0), bus.rresp.eq(0)]
        with m.If(bus.bready):
            m.d.sync += bus.bvalid.eq(0)
        with m.If(bus.awready):
            m.d.sync += bus.bvalid.eq(1)
            for register, held in {Register.PROGRAM: self.program, Register.TICKET: self.ticket}.items():
                with m.If(bus.awaddr[2:] == register // 4):
                    parts = (
                        Mux(bus.wstrb[at], bus.wdata.word_select(at, 8), held.word_select(at, 8)) for at in range(4)
                    )
                    m.d.sync += held.eq(Cat(parts))

        values = {Register.IDENTITY: self._identity, Register.PROGRAM: self.program, Register.TICKET: self.ticket}
        values |= {Register.FINISHED: self.finished, Register.FAULTS: self.faults}
        values |= {Register.CYCLES: self.cycles[:32], Register.CYCLES_HIGH: self.cycles[32:]}
        with m.If(bus.rready):
            m.d.sync += bus.rvalid.eq(0)
        with m.If(bus.arvalid & bus.arready):
            m.d.sync += [bus.rvalid.eq(1), bus.rdata.eq(0)]
            for register, value in values.items():
                with m.If(bus.araddr[2:] == register // 4):
                    m.d.sync += bus.rdata.eq(value)
        return m
