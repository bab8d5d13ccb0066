"""The instructions that multiply words, and the conversions that fill those words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tuner.backends.cpu.isa import Arithmetic, Isa
from tuner.backends.cpu.tir import Code, Value, call, call_imported, multiply_add
from tuner.backends.cpu.vector_math import ROUNDER

# TVM's code generator has no bfloat16 vectors, so these functions reach their intrinsics through LLVM's own language.
_X86_BFLOAT16_SOURCE = """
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
_NEON_BFLOAT16_SOURCE = """
declare <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float>, <8 x bfloat>, <8 x bfloat>)

define linkonce_odr <4 x float> @dot_bfloat16(<4 x float> %sum, <4 x float> %a, <4 x float> %b) {
  %x = bitcast <4 x float> %a to <8 x bfloat>
  %y = bitcast <4 x float> %b to <8 x bfloat>
  %r = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float> %sum, <8 x bfloat> %x, <8 x bfloat> %y)
  ret <4 x float> %r
}

define linkonce_odr <4 x float> @round_bfloat16(<4 x float> %low, <4 x float> %high) {
  %both = shufflevector <4 x float> %low, <4 x float> %high,
    <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %x = fptrunc <8 x float> %both to <8 x bfloat>
  %r = bitcast <8 x bfloat> %x to <4 x float>
  ret <4 x float> %r
}
"""
# LLVM would copy the lane into a register of its own first, and run out of registers.
_NEON_BFLOAT16_BY_LANE = """
define linkonce_odr <4 x float> @dot_bfloat16_LANE(<4 x float> %sum, <4 x float> %a, <4 x float> %b) {
  %r = call <4 x float> asm "bfdot $0.4s, $2.8h, $3.2h[LANE]", "=w,0,w,w"(
    <4 x float> %sum, <4 x float> %a, <4 x float> %b)
  ret <4 x float> %r
}
"""
_SOURCES = {
    "avx512_bf16": _X86_BFLOAT16_SOURCE,
    "bf16": _NEON_BFLOAT16_SOURCE + "".join(_NEON_BFLOAT16_BY_LANE.replace("LANE", lane) for lane in "0123"),
}


def import_sources(code: Code, extensions: Iterable[str | None]) -> None:
    for extension in extensions:
        if extension in _SOURCES:
            code.import_llvm(_SOURCES[extension])


def dot(arithmetic: Arithmetic, total: Value, row: Value, columns: Value) -> Value:
    """total += row . columns, in each lane. Words travel as float32, whatever they hold."""
    lanes = columns.lanes
    if arithmetic.name == "float32":
        return multiply_add(row, columns, total)
    row = row.spread(lanes)
    if arithmetic.name == "bfloat16":
        return call_imported("dot_bfloat16", total, columns, row)
    if arithmetic.extension in ("asimddp", "i8mm"):  # Only the last operand can be a lane.
        return call("aarch64.neon.sdot", "int32", lanes, total, columns.bits_as("int8"), row.bits_as("int8"))
    return call(
        f"x86.avx512.vpdpbusd.{32 * lanes}", "int32", lanes, total, row.bits_as("int8"), columns.bits_as("int8")
    )


def dot_by_lane(arithmetic: Arithmetic, total: Value, words: Value, lane: int, columns: Value) -> Value:
    """`dot`, on NEON, of one of a row's words."""
    if arithmetic.name == "bfloat16":
        return call_imported(f"dot_bfloat16_{lane}", total, columns, words)
    # LLVM sees that it is a lane only if it has the sums' type.
    return dot(arithmetic, total, words.bits_as(total.kind).pick([lane] * 4), columns)


def square(total: Value, rows: Value, columns: Value) -> Value:
    """total[2, 2] += rows[2, 8] @ columns[2, 8].T, in int8."""
    return call("aarch64.neon.smmla", "int32", 4, total, rows.bits_as("int8"), columns.bits_as("int8"))


def row_bias(isa: Isa) -> int:
    """x86 multiplies unsigned bytes by signed ones, so a row's bytes have 128 added: this word, by exclusive or."""
    return 0 if isa.name == "neon" else -0x7F7F7F80


def consecutive_words(code: Code, arithmetic: Arithmetic, steps: Value) -> Value:
    """A word from each `depth` neighbouring lanes."""
    if arithmetic.name == "bfloat16":
        steps, half = code.let(steps), steps.lanes // 2
        return call_imported("round_bfloat16", steps.pick(range(half)), steps.pick(range(half, 2 * half)))
    return _nearest(steps).cast("int8").bits_as("float32") if arithmetic.scaled else steps


def interleaved_words(code: Code, arithmetic: Arithmetic, steps: Sequence[Value]) -> Value:
    """A word from the same lane of `depth` vectors."""
    if arithmetic.name == "bfloat16":
        halves = code.let(call_imported("round_bfloat16", *steps).bits_as("uint16"))
        order = [lane // 2 + steps[0].lanes * (lane % 2) for lane in range(halves.lanes)]
        return halves.pick(order).bits_as("float32")
    if not arithmetic.scaled:
        return steps[0]
    word = _nearest(steps[0]) & 0xFF
    for place, step in enumerate(steps[1:], 1):
        word = word | ((_nearest(step) & 0xFF) << 8 * place)
    return word.bits_as("float32")


def _nearest(x: Value) -> Value:
    """An integer whose low byte is x, rounded."""
    return (x + ROUNDER).bits_as("int32")
