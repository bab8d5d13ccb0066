"""The FPGAs that a design can be fitted to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ragtune.errors import InputError
from ragtune.runtime.target import Target

MEMORY_LATENCY = 32
"""Of the simulated memory, in cycles."""


@dataclass(frozen=True)
class Resources:
    luts: int
    flip_flops: int
    dsps: int
    block_rams: float
    """Of 36 Kib on AMD's parts, and of 4 Kib on Lattice's."""

    def __str__(self) -> str:
        return ", ".join(f"{count:,g} {name}" for name, count in self._named().items())

    def beyond(self, room: Resources) -> str | None:
        limits = room._named()
        over = [f"{n:,g} {name} of {limits[name]:,g}" for name, n in self._named().items() if n > limits[name]]
        return " and ".join(over) or None

    def _named(self) -> dict[str, float]:
        return {"LUTs": self.luts, "flip-flops": self.flip_flops, "DSPs": self.dsps, "block RAMs": self.block_rams}


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    family: Literal["xc7", "xcup", "ice40"]
    room: Resources
    assumed_mhz: float
    nextpnr: tuple[str, ...] = ()
    """The options that name it, if open tools can route it."""

    @property
    def block_lines(self) -> int:
        """The depth of a block RAM at its widest."""
        return 256 if self.family == "ice40" else 512

    @property
    def target(self) -> Target:
        return Target(backend="fpga", arch="fpga", isa=self.name, model="simulated fpga")


PARTS = {
    part.name: part
    for part in (
        Part("xc7z020", "Zynq 7020, as on a PYNQ-Z2", "xc7", Resources(53_200, 106_400, 220, 140), 100),
        Part("xc7z010", "Zynq 7010", "xc7", Resources(17_600, 35_200, 80, 60), 100),
        Part("xczu9eg", "Zynq UltraScale+ ZU9EG, as on a ZCU102", "xcup", Resources(274_080, 548_160, 2520, 912), 200),
        Part(
            "ice40hx8k",
            "Lattice iCE40 HX8K",
            "ice40",
            Resources(7680, 7680, 0, 32),
            30,
            ("--hx8k", "--package", "ct256"),
        ),
    )
}
DEFAULT_PART = "xc7z020"


def part_named(name: str) -> Part:
    if name not in PARTS:
        raise InputError(f"there is no part {name!r}: the choices are {', '.join(PARTS)}")
    return PARTS[name]


def part_in(device: str) -> Part:
    """The part of `fpga` or `fpga:PART`."""
    _, colon, name = device.partition(":")
    return part_named(name if colon else DEFAULT_PART)
