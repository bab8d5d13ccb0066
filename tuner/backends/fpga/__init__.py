"""The FPGA back end. The hardware is part of the schedule, and the target's `isa` names the part."""

from __future__ import annotations

from collections.abc import Sequence

from ragtune.operators import Operator
from ragtune.runtime.fpga.image import Design
from ragtune.runtime.target import Target
from tuner.backends import Lengths
from tuner.backends.blocks import lengths_around
from tuner.backends.fpga.chains import chain_of, chain_operator
from tuner.backends.fpga.describe import describe_design
from tuner.backends.fpga.features import features_of
from tuner.backends.fpga.parts import part_named
from tuner.backends.fpga.plan import REVISION, design_of
from tuner.backends.fpga.space import hardware_knobs, space_of
from tuner.space import Schedule, Space

__all__ = ["FpgaBackend", "chain_operator", "hardware_knobs"]


class FpgaBackend:
    """`threads` counts a CPU's, and means nothing here."""

    generator_version = REVISION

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

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        from tuner.backends.fpga.build import build_bundle

        return build_bundle(operator, schedule, _design(operator, schedule, target), target, self.generator_version)


def _design(operator: Operator, schedule: Schedule, target: Target) -> Design:
    return design_of(chain_of(operator), schedule, part_named(target.isa))
