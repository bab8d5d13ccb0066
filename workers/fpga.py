"""A simulated FPGA as a board."""

from __future__ import annotations

from ragtune.runtime.fpga.simulator import MEMORY_BYTES
from tuner.backends.fpga import tools
from tuner.backends.fpga.parts import MEMORY_LATENCY, Part
from workers.probe import Device


def probe(name: str, part: Part) -> Device:
    tools.require_for(part)
    clock = "clock by nextpnr for finalists" if part.nextpnr else f"{part.assumed_mhz:g} MHz assumed"
    memory = f"memory of {MEMORY_LATENCY} cycles' latency and 8 bytes a cycle each way"
    return Device(name, part.target, 1, MEMORY_BYTES, "simulated", f"{part.title}, under Verilator: {clock}; {memory}")
