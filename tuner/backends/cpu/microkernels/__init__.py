"""The registry of micro-kernels, and which of them a contraction can use."""

from __future__ import annotations

from ragtune.runtime.target import Target
from tuner.backends.cpu.microkernels import arm, portable, x86
from tuner.backends.cpu.microkernels.record import MicroKernel

MICRO_KERNELS = [
    portable.MULTIPLY_ADD,
    x86.AVX512_BF16,
    x86.AVX512_INT8,
    x86.AVX2_INT8,
    x86.AVX512_VNNI,
    x86.AVX_VNNI,
    arm.FMLA,
    arm.BFDOT,
    arm.SDOT,
    arm.SMMLA,
]
"""Fastest last. Of two with one name that a CPU has, the later is used."""
_PERMITTED = {"bfloat16": ("float32", "bfloat16"), "int8": ("float32", "bfloat16", "int8")}


def micro_kernels(precision: str, target: Target) -> dict[str, MicroKernel]:
    """What the precision permits and the CPU has, by name."""
    permitted, present = _PERMITTED.get(precision, ("float32",)), (None, *target.extensions)
    return {
        kernel.name: kernel
        for kernel in MICRO_KERNELS
        if target.isa in kernel.isas and kernel.packing.dtype in permitted and kernel.extension in present
    }
