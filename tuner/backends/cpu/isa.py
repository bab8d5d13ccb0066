"""What each instruction set offers, and which arithmetic a contraction can use on it."""

from __future__ import annotations

from dataclasses import dataclass

from ragtune.errors import InputError
from ragtune.runtime.target import INSTRUCTION_SETS, Target


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    """32-bit words in a vector register."""
    registers: int
    triple: str
    cpu: str
    """LLVM's name for the oldest CPU with these instructions, so that a library runs on every later one."""


@dataclass(frozen=True)
class Arithmetic:
    """How a register tile multiplies. Operands are 32-bit words, each holding `depth` steps of the reduction."""

    name: str
    depth: int = 1
    extension: str | None = None
    by_lane: bool = False
    """One operand can be a lane of a register."""

    @property
    def scaled(self) -> bool:
        return self.name == "int8"

    @property
    def in_squares(self) -> bool:
        """Whether one instruction multiplies two rows by two columns, over two words."""
        return self.extension == "i8mm"


FLOAT32 = Arithmetic("float32")
_ISAS = (
    Isa("avx512", 16, 32, "x86_64-linux-gnu", "x86-64-v4"),
    Isa("avx2", 8, 16, "x86_64-linux-gnu", "x86-64-v3"),
    Isa("sse2", 4, 16, "x86_64-linux-gnu", "x86-64"),
    Isa("neon", 4, 32, "aarch64-linux-gnu", "generic"),
)
_DOT_PRODUCTS = {
    "avx512": (Arithmetic("bfloat16", 2, "avx512_bf16"), Arithmetic("int8", 4, "avx512_vnni")),
    "avx2": (Arithmetic("int8", 4, "avx_vnni"),),
    "neon": (
        Arithmetic("float32", by_lane=True),
        Arithmetic("bfloat16", 2, "bf16", by_lane=True),
        Arithmetic("int8", 4, "asimddp", by_lane=True),
        Arithmetic("int8", 4, "i8mm"),
    ),
}
LLVM_ATTRIBUTES = {
    "avx512_bf16": "+avx512bf16",
    "avx512_vnni": "+avx512vnni",
    "avx_vnni": "+avxvnni",
    "asimddp": "+dotprod",
    "i8mm": "+i8mm,+dotprod",  # Every core that has the first has the second.
    "bf16": "+bf16",
}


def isa_of(target: Target) -> Isa:
    if target.isa not in INSTRUCTION_SETS.get(target.arch, ()):
        raise InputError(f"the CPU back end builds for x86_64 and aarch64, not {target.arch} with {target.isa}")
    return next(isa for isa in _ISAS if isa.name == target.isa)


def arithmetics(precision: str, target: Target) -> dict[str, Arithmetic]:
    """What the precision permits and the CPU has, cheapest last. Of two with one name, the later is used."""
    permitted = ("float32", *{"bfloat16": ("bfloat16",), "int8": ("bfloat16", "int8")}.get(precision, ()))
    present = (None, *target.extensions)
    dots = [a for a in _DOT_PRODUCTS.get(target.isa, ()) if a.name in permitted and a.extension in present]
    return {arithmetic.name: arithmetic for arithmetic in (FLOAT32, *dots)}
