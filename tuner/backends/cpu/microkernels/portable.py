"""The micro-kernel that every CPU runs."""

from tuner.backends.cpu.microkernels.record import FLOAT32, Instruction, MicroKernel

MULTIPLY_ADD = MicroKernel(
    "float32", ("avx512", "avx2", "sse2", "neon"), FLOAT32, Instruction("llvm.fmuladd", ("row", "columns", "sums"))
)
