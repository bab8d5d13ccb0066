"""NEON's products. It has no broadcast from memory, but multiplies by a register's lane."""

from dataclasses import replace

from tuner.backends.cpu.microkernels.portable import MULTIPLY_ADD
from tuner.backends.cpu.microkernels.record import BFLOAT16, INT8, Instruction, MicroKernel

_BFLOAT16_SOURCE = """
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
_BFLOAT16_BY_LANE = """
define linkonce_odr <4 x float> @dot_bfloat16_LANE(<4 x float> %sum, <4 x float> %a, <4 x float> %b) {
  %r = call <4 x float> asm "bfdot $0.4s, $2.8h, $3.2h[LANE]", "=w,0,w,w"(
    <4 x float> %sum, <4 x float> %a, <4 x float> %b)
  ret <4 x float> %r
}
"""
# Only the last operand can be a lane.
_SDOT = Instruction("llvm.aarch64.neon.sdot", ("sums", "columns", "row"), "int8")

FMLA = replace(MULTIPLY_ADD, isas=("neon",), by_lane=MULTIPLY_ADD.instruction)
BFDOT = MicroKernel(
    name="bfloat16",
    isas=("neon",),
    packing=BFLOAT16,
    instruction=Instruction("dot_bfloat16", ("sums", "columns", "row")),
    by_lane=Instruction("dot_bfloat16_{lane}", ("sums", "columns", "row")),
    extension="bf16",
    llvm_features="+bf16",
    source=_BFLOAT16_SOURCE + "".join(_BFLOAT16_BY_LANE.replace("LANE", lane) for lane in "0123"),
)
SDOT = MicroKernel("int8", ("neon",), INT8, _SDOT, by_lane=_SDOT, extension="asimddp", llvm_features="+dotprod")
SMMLA = MicroKernel(
    name="int8",
    isas=("neon",),
    packing=INT8,
    instruction=_SDOT,
    in_squares=Instruction("llvm.aarch64.neon.smmla", ("sums", "row", "columns"), "int8", rows=2),
    extension="i8mm",
    llvm_features="+i8mm,+dotprod",  # Every core that has the first has the second.
)
