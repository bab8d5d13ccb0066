"""What a worker was asked to be. `ragtune worker` passes its options on as these arguments."""

from __future__ import annotations

import argparse
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from ragtune.errors import InputError

if TYPE_CHECKING:
    from workers.probe import Device


@dataclass(frozen=True)
class Options:
    server: str
    backend: str
    name: str | None
    cores: list[str]
    no_build: bool
    build_only: bool
    emulate: str | None
    part: str | None
    as_json: bool

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        parser = argparse.ArgumentParser(prog="ragtune worker")
        parser.add_argument("--server", required=True)
        parser.add_argument("--backend", default="cpu")
        parser.add_argument("--name")
        parser.add_argument("--cores", action="append", default=[])
        parser.add_argument("--no-build", action="store_true")
        parser.add_argument("--build-only", action="store_true")
        parser.add_argument("--emulate")
        parser.add_argument("--part")
        parser.add_argument("--json", dest="as_json", action="store_true")
        return cls(**vars(parser.parse_args(arguments)))

    def __post_init__(self) -> None:
        if self.build_only and (self.no_build or self.emulate is not None):
            raise InputError(f"--build-only times nothing, so it cannot go with {self._cpu_flags()[1]}")
        if self.backend != "cpu" and (flags := self._cpu_flags()):
            raise InputError(f"{flags[0]} is for the cpu back end, not for {self.backend}")
        if self.part is not None and self.backend != "fpga":
            raise InputError(f"--part goes with --backend fpga, not {self.backend}")

    @property
    def _device(self) -> str:
        return self.backend if self.part is None else f"fpga:{self.part}"

    def shared_arguments(self) -> list[str]:
        """What the boards of one machine have in common."""
        return [f"--server={self.server}", f"--backend={self._device}", *self._cpu_flags()]

    def default_name(self) -> str:
        """A machine's workers of different kinds can then run side by side."""
        kind = "builder" if self.build_only else f"emulated-{self.emulate}" if self.emulate else self._device
        return socket.gethostname() + ("" if kind == "cpu" else f"-{kind.replace(':', '-')}")

    def device(self, name: str) -> Device:
        from tuner.backends.cpu.linker import c_compiler
        from tuner.backends.fpga.parts import part_in
        from workers import emulation, fpga
        from workers.probe import probe

        backend = self._device
        if part := part_in(backend):
            return fpga.probe(name, part)
        if numbered := re.fullmatch(r"(cuda|opencl):([0-9]{1,4})", backend):
            backend, os.environ["RAGTUNE_GPU"] = numbered.groups()  # The measuring children read it too.
        device = probe(backend, name)
        if self.emulate is not None:
            device = emulation.emulated(device, self.emulate)
        if self.no_build:
            return replace(device, role="measure", builds_for=())
        if backend == "cpu" and not (self.build_only and device.builds_for):
            c_compiler(device.target.arch)  # It says what to install now, and not when a job fails.
        return replace(device, role="build") if self.build_only else device

    def _cpu_flags(self) -> list[str]:
        flags = {"--build-only": self.build_only, "--no-build": self.no_build}
        flags[f"--emulate={self.emulate}"] = self.emulate is not None
        return [flag for flag, is_set in flags.items() if is_set]
