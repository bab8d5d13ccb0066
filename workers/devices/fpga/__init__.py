"""A simulated FPGA as a board."""

from __future__ import annotations

from ragtune.runtime.executors.fpga.simulator import MEMORY_BYTES
from tuner.backends.fpga.parts import MEMORY_LATENCY, part_named
from workers.board import Board
from workers.devices.base import BoardDevice
from workers.devices.fpga.batches import batches_of
from workers.devices.fpga.runner import SimulatedRunner
from workers.measuring.messages import Announce, Task
from workers.options import Options


class Fpga(BoardDevice):
    options = ("--part",)
    has_variants = True
    build_seconds = 3600.0

    def probe(self, options: Options) -> Board:
        target = super().probe(options).target
        part = part_named(target.isa)
        clock = "clock by nextpnr for finalists" if part.nextpnr else f"{part.assumed_mhz:g} MHz assumed"
        memory = f"memory of {MEMORY_LATENCY} cycles' latency and 8 bytes a cycle each way"
        return Board(target, 1, MEMORY_BYTES, "simulated", f"{part.title}, under Verilator: {clock}; {memory}")

    def admit(self, task: Task) -> None:
        batches_of(task.workload, whole=True)

    def runner(self, announce: Announce) -> SimulatedRunner:
        return SimulatedRunner(announce)

    def finalise(self, bundle: bytes) -> bytes:
        """Synthesis, which adds its resources, and on an open part its bitstream and clock. It may not fit."""
        from tuner.backends.fpga.build import implement

        return implement(bundle)
