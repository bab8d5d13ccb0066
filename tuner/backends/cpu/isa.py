"""What each instruction set offers."""

from __future__ import annotations

from dataclasses import dataclass

from ragtune.errors import InputError
from ragtune.runtime.target import INSTRUCTION_SETS, Target

PAGE_BYTES = 4096
"""A core's prefetcher follows one stream in each page of memory."""


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    """32-bit words in a vector register."""
    registers: int
    triple: str
    cpu: str
    """LLVM's name for the oldest CPU with these instructions, so that a library runs on every later one."""

    @property
    def register_names(self) -> list[str]:
        return [f"{'v' if self.name == 'neon' else 'xmm'}{number}" for number in range(self.registers)]

    @property
    def has_masks(self) -> bool:
        """Whether one instruction loads some lanes and leaves the memory of the others untouched."""
        return self.name in ("avx512", "avx2")


_ISAS = (
    Isa("avx512", 16, 32, "x86_64-linux-gnu", "x86-64-v4"),
    Isa("avx2", 8, 16, "x86_64-linux-gnu", "x86-64-v3"),
    Isa("sse2", 4, 16, "x86_64-linux-gnu", "x86-64"),
    Isa("neon", 4, 32, "aarch64-linux-gnu", "generic"),
)


def isa_of(target: Target) -> Isa:
    if target.isa not in INSTRUCTION_SETS.get(target.arch, ()):
        raise InputError(f"the CPU back end builds for x86_64 and aarch64, not {target.arch} with {target.isa}")
    return next(isa for isa in _ISAS if isa.name == target.isa)
