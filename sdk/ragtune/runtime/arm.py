"""Which ARM cores a machine has. Linux gives a core's maker and part only as numbers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

FEATURES = ("asimddp", "i8mm", "bf16")
"""The dot products that kernels can use, as /proc/cpuinfo names them."""


@dataclass(frozen=True)
class Core:
    name: str
    features: tuple[str, ...] = ()
    l1_bytes: int = 64 << 10
    l2_bytes: int = 512 << 10
    """A chip's maker chooses the caches. These are usual sizes, for where the kernel does not tell."""


_DOT = FEATURES[:1]
# By implementer and part, as in Linux's arch/arm64/include/asm/cputype.h.
CORES = {
    (0x41, 0xD03): Core("cortex-a53", (), 32 << 10),
    (0x41, 0xD05): Core("cortex-a55", _DOT, 32 << 10, 128 << 10),
    (0x41, 0xD07): Core("cortex-a57", (), 32 << 10, 2 << 20),
    (0x41, 0xD08): Core("cortex-a72", (), 32 << 10, 1 << 20),
    (0x41, 0xD09): Core("cortex-a73", (), 64 << 10, 1 << 20),
    (0x41, 0xD0A): Core("cortex-a75", _DOT, 64 << 10, 256 << 10),
    (0x41, 0xD0B): Core("cortex-a76", _DOT),
    (0x41, 0xD0C): Core("neoverse-n1", _DOT, 64 << 10, 1 << 20),
    (0x41, 0xD0D): Core("cortex-a77", _DOT),
    (0x41, 0xD40): Core("neoverse-v1", FEATURES, 64 << 10, 1 << 20),
    (0x41, 0xD41): Core("cortex-a78", _DOT),
    (0x41, 0xD42): Core("cortex-a78ae", _DOT, 64 << 10, 256 << 10),
    (0x41, 0xD44): Core("cortex-x1", _DOT, 64 << 10, 1 << 20),
    (0x41, 0xD46): Core("cortex-a510", FEATURES, 32 << 10, 128 << 10),
    (0x41, 0xD47): Core("cortex-a710", FEATURES),
    (0x41, 0xD49): Core("neoverse-n2", FEATURES, 64 << 10, 1 << 20),
    (0x41, 0xD4F): Core("neoverse-v2", FEATURES, 64 << 10, 1 << 20),
    (0x41, 0xD80): Core("cortex-a520", FEATURES, 32 << 10, 128 << 10),
    (0x41, 0xD81): Core("cortex-a720", FEATURES),
    (0x4E, 0x003): Core("denver-2", (), 64 << 10, 2 << 20),
    (0x4E, 0x004): Core("carmel", (), 64 << 10, 2 << 20),
}


def _numbered(maker: int, part: int) -> Core:
    return Core(f"aarch64 {maker:#04x} {part:#05x}")


def cpus_by_core(processors: Sequence[Mapping[str, str]]) -> dict[Core, set[int]]:
    """From the entries of /proc/cpuinfo."""
    cpus: dict[Core, set[int]] = {}
    for fields in processors:
        try:
            maker, part = int(fields["cpu implementer"], 16), int(fields["cpu part"], 16)
            number = int(fields["processor"])
        except (KeyError, ValueError):
            continue
        cpus.setdefault(CORES.get((maker, part), _numbered(maker, part)), set()).add(number)
    return cpus


def model_of(core: Core, flags: Collection[str]) -> str:
    """An old kernel or a hypervisor can hide a feature. Such a board cannot run its peers' kernels, so it is apart."""
    hidden = [f"no {name}" for name in core.features if name not in flags]
    added = [name for name in FEATURES if name in flags and name not in core.features]
    return " ".join([core.name, *hidden, *added])


def numbered_model(model: str, flags: Collection[str]) -> str:
    """What a known core's model would be called if `CORES` lacked it. Any other model keeps its name."""
    known = (_numbered(*numbers) for numbers, core in CORES.items() if model_of(core, flags) == model)
    return next((model_of(core, flags) for core in known), model)
