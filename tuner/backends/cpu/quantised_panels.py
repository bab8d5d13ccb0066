"""Panels of stored integers, which stay as small as they came.

    [group][scales, the sums to start from if the rows are biased, words][column]

A word holds four steps of int8. Of int4, byte n holds step n in its low half and step n + 4 in its high half.
"""

from __future__ import annotations

from collections.abc import Sequence

from tuner.backends.codegen.tir import Span, Value, value_of
from tuner.backends.cpu import dots, llvm
from tuner.backends.cpu.llvm import Code, Pointer, least
from tuner.backends.cpu.nodes import QuantisedLoad
from tuner.backends.cpu.scope import Scope
from tuner.lowering.quantised import STEPS

_ROW_BIAS = 128


def pack_panel(scope: Scope, load: QuantisedLoad, first: Pointer, columns: Span, steps: Span) -> None:
    """Lanes past the last column repeat it."""
    code, form, width, depth = scope.code, load.form, load.tile.width, load.operand.depth
    with code.loop(0, width) as lane, code.loop(*steps, form.group) as start:
        column = scope.at({load.operand.index: code.let(least(columns[0] + lane, columns[1] - 1))})
        group = code.pin(first + ((start - steps[0]) // form.group * load.group_words + lane))
        code.store(group, column.at({depth: start}).number(form.scale))
        words, total = code.pin(group.as_kind("int32")), code.variable(value_of(0, "int32"), STEPS)
        with code.loop(0, form.group // STEPS) as number:
            values = code.let(column.across(depth, start + number * STEPS, STEPS).read(form.integers).spread(STEPS))
            total.set(total.get() + values.cast("int32"))
            for at, word in enumerate(_words(code, load, values)):
                code.store(words + ((number * (form.bits // 4) + at) * width + load.group_header), word)
        if load.tile.kernel.packing.row_bias:
            code.store(words + width, llvm.call("vector.reduce.add", "int32", 1, total.get()) * -_ROW_BIAS)


def _words(code: Code, load: QuantisedLoad, values: Value) -> list[Value]:
    if load.form.bits == 4:
        values = code.let((values + load.raised_by) & 15)
    low, high = (code.let(values.pick(range(at, at + 4)).bits_as("int32")) for at in (0, 4))
    return [low | high << 4] if load.form.bits == 4 else [low, high]


def unpacked(code: Code, load: QuantisedLoad, stored: Sequence[Value], word: int) -> Value:
    """A register of the words that the micro-kernel takes, from the stored words of `STEPS` steps. None is scaled."""
    packing = load.tile.kernel.packing
    if not packing.scaled:
        steps = [_step(load, stored, word * packing.depth + extra) for extra in range(packing.depth)]
        return code.let(dots.interleaved_words(code, packing, steps))
    if load.form.bits == 8:
        return stored[word].bits_as("float32")
    return code.let(((stored[0] >> 4 if word else stored[0]) & 0x0F0F0F0F).bits_as("float32"))


def _step(load: QuantisedLoad, stored: Sequence[Value], step: int) -> Value:
    bits = load.form.bits
    word, shift = (stored[0], 8 * (step % 4) + 4 * (step // 4)) if bits == 4 else (stored[step // 4], 8 * (step % 4))
    if bits == 4 and word.lanes == 16:  # A permutation looks at four bits of each lane, so it is a table of halves.
        table = (llvm.ramp(16) << 28 >> 28).cast("float32")
        return llvm.call("x86.avx512.permvar.sf.512", "float32", 16, table, word >> shift)
    return (word << 32 - bits - shift >> 32 - bits).cast("float32")
