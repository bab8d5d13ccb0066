"""An ARM board under qemu. It runs the real binaries, so its checks count. Its times are qemu's, and say so."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import LooseModel
from ragtune.runtime.target import EMULATED, Target
from workers.board import Board
from workers.devices.cpu import Cpu
from workers.devices.emulated.candidate import EmulatedCandidate
from workers.devices.emulated.guest import Guest, core_named
from workers.devices.emulated.model import EmulatedModel
from workers.measuring.messages import Task
from workers.options import Options


class EmulatedCpu(Cpu):
    is_host_cpu = False
    candidate = EmulatedCandidate
    model_work = 3e8

    def load_model(self, source: LooseModel, task: Task) -> Model:
        return EmulatedModel(source, task.threads, core_named(task.target.model.removeprefix(EMULATED)))

    def name_suffix(self, options: Options) -> str:
        return f"-emulated-{options.emulate}"

    def _board(self, options: Options) -> Board:
        """Raises a RagtuneError that says what to install, unless a program runs under qemu here."""
        host, name = super()._board(options), str(options.emulate)
        with closing(Guest(core_named(name))) as guest:
            guest.free(guest.allocate(1))
        hardware = f"{name} under qemu, on {host.hardware}"
        return replace(host, target=target_of(name), timing="emulated", hardware=hardware)


def target_of(name: str) -> Target:
    core = core_named(name)
    return Target(
        arch="aarch64",
        isa="neon",
        extensions=core.features,
        model=EMULATED + name,
        l1_bytes=core.l1_bytes,
        l2_bytes=core.l2_bytes,
    )
