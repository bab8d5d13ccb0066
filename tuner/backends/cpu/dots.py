"""The instructions that multiply words, and the conversions that fill those words."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.backends.cpu.isa import Arithmetic, Isa
from tuner.backends.cpu.tir import Code, Value, call, call_imported, multiply_add
from tuner.backends.cpu.vector_math import ROUNDER

# TVM's code generator has no bfloat16 vectors, so these two reach their intrinsics through LLVM's own language.
BFLOAT16_SOURCE = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
declare <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float>, <16 x float>)

define linkonce_odr <16 x float> @dot_bfloat16(<16 x float> %sum, <16 x float> %a, <16 x float> %b) {
  %x = bitcast <16 x float> %a to <32 x bfloat>
  %y = bitcast <16 x float> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sum, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}

define linkonce_odr <16 x float> @round_bfloat16(<16 x float> %low, <16 x float> %high) {
  %x = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
  %r = bitcast <32 x bfloat> %x to <16 x float>
  ret <16 x float> %r
}
"""


def dot(arithmetic: Arithmetic, total: Value, row: Value, columns: Value) -> Value:
    """total += row . columns, in each lane. Words travel as float32, whatever they hold."""
    lanes = columns.lanes
    if arithmetic.name == "float32":
        return multiply_add(row, columns, total)
    row = row.spread(lanes)
    if arithmetic.name == "bfloat16":
        return call_imported("dot_bfloat16", total, columns, row)
    name = "aarch64.neon.sdot" if arithmetic.extension == "asimddp" else f"x86.avx512.vpdpbusd.{32 * lanes}"
    return call(name, "int32", lanes, total, row.bits_as("int8"), columns.bits_as("int8"))


def row_bias(isa: Isa) -> int:
    """x86 multiplies unsigned bytes by signed ones, so a row's bytes have 128 added: this word, by exclusive or."""
    return 0 if isa.name == "neon" else -0x7F7F7F80


def consecutive_words(code: Code, arithmetic: Arithmetic, steps: Value) -> Value:
    """A word from each `depth` neighbouring lanes."""
    if arithmetic.name == "bfloat16":
        steps = code.let(steps)
        return call_imported("round_bfloat16", steps.pick(range(16)), steps.pick(range(16, 32)))
    return _nearest(steps).cast("int8").bits_as("float32") if arithmetic.scaled else steps


def interleaved_words(code: Code, arithmetic: Arithmetic, steps: Sequence[Value]) -> Value:
    """A word from the same lane of `depth` vectors."""
    if arithmetic.name == "bfloat16":
        halves = code.let(call_imported("round_bfloat16", *steps).bits_as("uint16"))
        return halves.pick([lane // 2 + 16 * (lane % 2) for lane in range(32)]).bits_as("float32")
    if not arithmetic.scaled:
        return steps[0]
    word = _nearest(steps[0]) & 0xFF
    for place, step in enumerate(steps[1:], 1):
        word = word | ((_nearest(step) & 0xFF) << 8 * place)
    return word.bits_as("float32")


def _nearest(x: Value) -> Value:
    """An integer whose low byte is x, rounded."""
    return (x + ROUNDER).bits_as("int32")
