"""What a board does differently for each back end: how it finds its device, and how it runs a kernel there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ragtune.errors import InputError

if TYPE_CHECKING:
    from workers.measuring.messages import Task
    from workers.measuring.runner import Candidate
    from workers.probe import Device


class Equipment(Protocol):
    """The worker imports it, so it loads no driver or compiler until these are called."""

    def probe(self, name: str) -> Device:
        """Raises a RagtuneError that says what is missing, if this machine has no such device."""

    def candidate(self, task: Task, bundle: bytes) -> Candidate:
        """Called in the measuring child, which is replaced after any failure."""


def equipment(backend: str) -> Equipment:
    if backend == "cpu":
        from workers import cpu

        return cpu
    if backend in ("cuda", "opencl"):
        from workers.gpu import Gpu

        return Gpu(backend)
    raise InputError(f"there is no back end {backend!r}: the choices are cpu, cuda, opencl, fpga")
