"""x86's dot products."""

from dataclasses import replace

from tuner.backends.cpu.microkernels.record import BFLOAT16, INT8, Instruction, MicroKernel

# TVM's code generator has no bfloat16 vectors, so these functions reach their intrinsics through LLVM's own language.
_BFLOAT16_SOURCE = """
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

AVX512_BF16 = MicroKernel(
    name="bfloat16",
    isas=("avx512",),
    packing=BFLOAT16,
    instruction=Instruction("dot_bfloat16", ("sums", "columns", "row")),
    extension="avx512_bf16",
    llvm_features="+avx512bf16",
    source=_BFLOAT16_SOURCE,
)
AVX512_VNNI = MicroKernel(
    name="int8",
    isas=("avx512",),
    # It multiplies unsigned bytes by signed ones, so a row's bytes have 128 added.
    packing=replace(INT8, row_bias=-0x7F7F7F80),
    instruction=Instruction("llvm.x86.avx512.vpdpbusd.{bits}", ("sums", "row", "columns"), "int8"),
    extension="avx512_vnni",
    llvm_features="+avx512vnni",
)
AVX_VNNI = replace(AVX512_VNNI, isas=("avx2",), extension="avx_vnni", llvm_features="+avxvnni")
