"""The FPGA back end's answers, each read from a schedule's design."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.operators import Operator
from ragtune.runtime.executors.fpga.image import Design
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from tuner.backends.base import Accelerator, Backend
from tuner.backends.blocks import lengths_around
from tuner.backends.fpga.chains import chain_of
from tuner.backends.fpga.describe import describe_design
from tuner.backends.fpga.features import features_of
from tuner.backends.fpga.parts import Resources, part_in, part_named
from tuner.backends.fpga.patterns import CHAINS, operator_of
from tuner.backends.fpga.plan import REVISION, design_of
from tuner.backends.fpga.space import hardware_knobs, space_of
from tuner.backends.fpga.tools import require_for
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space


class FpgaBackend(Backend):
    """`threads` counts a CPU's, and means nothing here."""

    device_kind = "FPGA"
    generator_version = REVISION
    accelerator = Accelerator("an FPGA", "int8", "linear layers over tokens", CHAINS, operator_of, hardware_knobs)
    final_round_rebuilds = True

    def local_target(self, device: str) -> Target:
        """The device is the simulator of a part."""
        part = part_in(device)
        require_for(part)
        return part.target

    def space(self, operator: Operator, target: Target, threads: int) -> Space:
        return space_of(chain_of(operator), part_named(target.isa))

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        return features_of(_design(operator, schedule, target), part_named(target.isa), batches)

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        tiling = _design(operator, schedule, target).tiling
        return lengths_around([tiling.rows if tiling else 2])  # A stage holds two rows.

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        return describe_design(_design(operator, schedule, target))

    def describe_library(self, library: Library) -> str | None:
        if not (used := library.provenance.get("resources")):
            return None
        clock = f"{library.provenance['clock_mhz']:g} MHz ({library.provenance['clock']})"
        return f"On the {library.target.isa}: {Resources(**used)}, at {clock}."

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.fpga.build import build_bundle

        return build_bundle(operator, schedule, _design(operator, schedule, target), target, self.generator_version)


def _design(operator: Operator, schedule: Schedule, target: Target) -> Design:
    return design_of(chain_of(operator), schedule, part_named(target.isa))
