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
# vpmaddubsw adds two products in 16 bits, and vpmaddwd by ones widens them. A pair of steps shares the widening.
_SHORT_SUMS_SOURCE = """
declare SHORTS @llvm.x86.MULTIPLY(BYTES, BYTES)
declare INTS @llvm.x86.WIDEN(SHORTS, SHORTS)

define linkonce_odr INTS @dot_int8(INTS %sums, BYTES %row, BYTES %columns) {
  %short = call SHORTS @llvm.x86.MULTIPLY(BYTES %row, BYTES %columns)
  %wide = call INTS @llvm.x86.WIDEN(SHORTS %short, SHORTS splat (i16 1))
  %r = add INTS %sums, %wide
  ret INTS %r
}

define linkonce_odr INTS @dot_int8_pair(INTS %sums, BYTES %row, BYTES %columns, BYTES %row2, BYTES %columns2) {
  %first = call SHORTS @llvm.x86.MULTIPLY(BYTES %row, BYTES %columns)
  %second = call SHORTS @llvm.x86.MULTIPLY(BYTES %row2, BYTES %columns2)
  %short = add SHORTS %first, %second
  %wide = call INTS @llvm.x86.WIDEN(SHORTS %short, SHORTS splat (i16 1))
  %r = add INTS %sums, %wide
  ret INTS %r
}
"""


def _short_sums_source(lanes: int, multiply: str, widen: str) -> str:
    types = {"BYTES": f"<{4 * lanes} x i8>", "SHORTS": f"<{2 * lanes} x i16>", "INTS": f"<{lanes} x i32>"}
    source = _SHORT_SUMS_SOURCE
    for name, text in (types | {"MULTIPLY": multiply, "WIDEN": widen}).items():
        source = source.replace(name, text)
    return source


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
AVX2_INT8 = MicroKernel(
    name="int8",
    isas=("avx2",),
    packing=replace(AVX512_VNNI.packing, short_sums=True),
    instruction=Instruction("dot_int8", ("sums", "row", "columns"), "int8"),
    in_pairs=Instruction("dot_int8_pair", ("sums", "row", "columns"), "int8"),
    tile_rows=4,
    source=_short_sums_source(8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
)
AVX512_INT8 = replace(
    AVX2_INT8,
    isas=("avx512",),
    source=_short_sums_source(16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
)
