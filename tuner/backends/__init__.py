"""The back-end seam: a schedule space, features and a build for one kind of device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.target import Target
from tuner.ops.samples import Lengths
from tuner.space import Schedule, Space

__all__ = ["Backend", "Lengths", "get_backend"]


class Backend(Protocol):
    """Only `build` loads the compiler."""

    generator_version: int
    """Rises when a schedule's code changes, which makes stored times stale."""

    def space(self, operator: Operator, target: Target, threads: int) -> Space: ...

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        """Numbers for the cost model. The names are the same for every operator."""

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        """Lengths one below, at and one above each tile of the schedule."""

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        """The loop nest, as text for people."""

    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        """A bundle that holds this one library."""


def get_backend(name: str) -> Backend:
    if name == "cpu":
        from tuner.backends.cpu import CpuBackend

        return CpuBackend()
    if name in ("cuda", "opencl"):
        from tuner.backends.gpu import GpuBackend

        return GpuBackend()
    if name == "fpga":
        from tuner.backends.fpga import FpgaBackend

        return FpgaBackend()
    raise InputError(f"there is no back end {name!r}: the choices are cpu, cuda, opencl, fpga")
