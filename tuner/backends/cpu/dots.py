"""A micro-kernel's instructions as code, and the conversions that fill their words."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.backends.codegen.tir import Value
from tuner.backends.cpu.llvm import Code, call, call_imported
from tuner.backends.cpu.microkernels.record import Instruction, Packing
from tuner.backends.cpu.vector_math import ROUNDER


def dot(instruction: Instruction, sums: Value, row: Value, columns: Value, lane: int | None = None) -> Value:
    """sums + row . columns, in each lane. With `lane`, `row` is a register, and the word is that lane of it.

    Words travel as float32, whatever they hold.
    """
    if lane is not None and "{lane}" not in instruction.name:
        # LLVM sees that it is a lane only if it has the sums' type.
        row = row.bits_as(sums.kind).pick([lane] * sums.lanes)
    words = {"row": row.spread(sums.lanes), "columns": columns}
    operands = [sums if name == "sums" else words[name].bits_as(instruction.word_type) for name in instruction.operands]
    name = instruction.name.format(bits=32 * sums.lanes, lane=lane)
    if name.startswith("llvm."):
        return call(name.removeprefix("llvm."), sums.kind, sums.lanes, *operands)
    return call_imported(name, *operands)


def dot_pair(instruction: Instruction, sums: Value, rows: Sequence[Value], columns: Sequence[Value]) -> Value:
    """sums + rows[0] . columns[0] + rows[1] . columns[1]"""
    words = [word.spread(sums.lanes) for step in zip(rows, columns, strict=True) for word in step]
    return call_imported(instruction.name, sums, *(word.bits_as(instruction.word_type) for word in words))


def consecutive_words(code: Code, packing: Packing, steps: Value) -> Value:
    """A word from each `depth` neighbouring lanes."""
    if packing.dtype == "bfloat16":
        steps, half = code.let(steps), steps.lanes // 2
        return call_imported("round_bfloat16", steps.pick(range(half)), steps.pick(range(half, 2 * half)))
    return _nearest(steps).cast("int8").bits_as("float32") if packing.scaled else steps


def interleaved_words(code: Code, packing: Packing, steps: Sequence[Value]) -> Value:
    """A word from the same lane of `depth` vectors."""
    if packing.dtype == "bfloat16":
        halves = code.let(call_imported("round_bfloat16", *steps).bits_as("uint16"))
        order = [lane // 2 + steps[0].lanes * (lane % 2) for lane in range(halves.lanes)]
        return halves.pick(order).bits_as("float32")
    if not packing.scaled:
        return steps[0]
    word = _nearest(steps[0]) & 0xFF
    for place, step in enumerate(steps[1:], 1):
        word = word | ((_nearest(step) & 0xFF) << 8 * place)
    return word.bits_as("float32")


def _nearest(x: Value) -> Value:
    """An integer whose low byte is x, rounded."""
    return (x + ROUNDER).bits_as("int32")
