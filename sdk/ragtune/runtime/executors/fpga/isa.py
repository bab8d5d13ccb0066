"""The registers and instructions of both architectures. The hardware's decoders are made from these tables.

Instructions are taken in order. A LOAD holds up those after it, while a MULTIPLY or STORE is only queued: so the loads
for one tile overlap the arithmetic of the tile before.
"""

from __future__ import annotations

from enum import IntEnum

WORD_BYTES = 8
BURST_WORDS = 16
INSTRUCTION_BYTES = 16
OPCODE_BITS = 3
MOST_PENDING = 15


class Register(IntEnum):
    IDENTITY = 0x00
    PROGRAM = 0x04
    TICKET = 0x08
    """The program runs when this differs from FINISHED, which takes its value at the end."""
    FINISHED = 0x0C
    CYCLES = 0x10
    CYCLES_HIGH = 0x14
    FAULTS = 0x18
    """Of the last run. Bit 0: the bus refused a read. Bit 1: a write. Bit 2: an instruction was unknown."""


class Op(IntEnum):
    END = 0
    LOAD = 1
    MULTIPLY = 2
    REQUANTISE = 3
    STORE = 4


class Buffer(IntEnum):
    INPUTS = 0
    WEIGHTS = 1
    PARAMETERS = 2
    TABLE = 3


class Gate(IntEnum):
    OPEN = 0
    SIGN = 1
    TABLE = 2


FIELDS: dict[Op, dict[str, int]] = {
    Op.END: {},
    # It starts once no more than `pending` of the multiplications before it are unfinished.
    Op.LOAD: {"buffer": 2, "stage": 3, "pending": 4, "line": 16, "address": 32, "words": 28},
    # The first three are lines of the buffers.
    Op.MULTIPLY: {"inputs": 16, "weights": 16, "parameters": 16, "last_row": 16, "last_block": 16, "last_step": 16},
    Op.REQUANTISE: {"gate": 2, "wide": 1},
    # Where the next results go. The stride is in words.
    Op.STORE: {"address": 32, "last_row": 16, "words": 28, "stride": 28},
}
"""Widths in bits, from the lowest, after the opcode."""

CHANNEL_FIELDS = ({"bias": 32, "multiplier": 16, "shift": 6}, {"gate_multiplier": 16, "gate_shift": 6})
"""The two words of an output channel's parameters."""


def encode(op: Op, **values: int) -> bytes:
    bits, at = int(op), OPCODE_BITS
    for name, width in FIELDS[op].items():
        if not 0 <= values[name] < 1 << width:
            raise OverflowError(f"{op.name}'s {name} has {width} bits, which cannot hold {values[name]}")
        bits |= values[name] << at
        at += width
    return bits.to_bytes(INSTRUCTION_BYTES, "little")
