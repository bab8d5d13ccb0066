"""On-chip memory, and pipeline registers."""

from __future__ import annotations

from amaranth import ClockSignal, Elaboratable, Instance, Module, Signal, Value
from amaranth.back import rtlil
from amaranth.lib.memory import Memory


def bank_netlist(lines: int) -> str:
    """One module for all the banks of this size. Amaranth spends time on every bit of each memory that it emits."""
    m = Module()
    m.submodules.memory = memory = Memory(shape=64, depth=lines, init=[])
    writer, reader = memory.write_port(), memory.read_port()
    ports = {"write": writer.en, "write_line": writer.addr, "write_word": writer.data}
    ports |= {"read": reader.en, "read_line": reader.addr, "read_word": reader.data}
    named = [(name, signal, None) for name, signal in ports.items()]
    return str(rtlil.convert(m, name=f"bank{lines}", ports=named, emit_src=False))


class LineBuffer(Elaboratable):  # type: ignore[misc]
    """Written a word at a time, and read a line at a time, from a bank for each word of a line."""

    def __init__(self, banks: int, lines: int) -> None:
        self.lines = max(lines, 2)
        self.seek, self.seek_line = Signal(), Signal(range(self.lines))
        self.write, self.word = Signal(), Signal(64)
        self.read, self.line = Signal(), Signal.like(self.seek_line)
        self.words = [Signal(64, name=f"word{at}") for at in range(banks)]
        """The line, a cycle after `read`."""

    def elaborate(self, platform: object) -> Module:
        m, bank, line = Module(), Signal(len(self.words), init=1), Signal.like(self.line)
        for at, word in enumerate(self.words):
            writing = {"i_write": self.write & bank[at], "i_write_line": line, "i_write_word": self.word}
            reading = {"i_read": self.read, "i_read_line": self.line, "o_read_word": word}
            m.submodules[f"bank{at}"] = Instance(
                f"bank{self.lines}", i_clk=ClockSignal(), i_rst=0, **writing, **reading
            )
        with m.If(self.write):
            m.d.sync += [bank.eq(bank.rotate_left(1)), line.eq(line + bank[-1])]
        with m.If(self.seek):
            m.d.sync += [bank.eq(1), line.eq(self.seek_line)]
        return m


class Pipeline:
    """Registers that all move on together, when `moves` is high."""

    def __init__(self, m: Module, moves: Value) -> None:
        self._m, self._moves = m, moves

    def later(self, value: Value, cycles: int = 1, resets: bool = False) -> Value:
        for _ in range(cycles):
            register = Signal(value.shape(), name="stage", reset_less=not resets)
            with self._m.If(self._moves):
                self._m.d.sync += register.eq(value)
            value = register
        return value
