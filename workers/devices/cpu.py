"""A CPU as a board."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from measure.rates import host_rates
from measure.throttling import Throttling
from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.target import (
    INSTRUCTION_SETS,
    ROOT,
    allowed_cpus,
    fastest_cluster,
    host_arch,
    host_clusters,
    host_target,
    usable_cpus,
)
from ragtune.toolchain import c_compiler
from tuner.trial import Rates
from workers.board import Board, memory_bytes
from workers.devices.base import BoardDevice
from workers.measuring.candidate import Candidate
from workers.options import Options


class CpuCandidate(Candidate):
    def rates(self) -> Rates:
        return host_rates()


class Cpu(BoardDevice):
    options = ("--build-only", "--no-build", "--emulate")
    is_host_cpu = True
    candidate: ClassVar[type[Candidate]] = CpuCandidate

    def probe(self, options: Options) -> Board:
        board = self._board(options)
        if options.no_build:
            return replace(board, role="measure")
        builds_for = linkable()
        if not (options.build_only and builds_for):
            c_compiler(board.target.arch)  # It says what to install now, and not when a job fails.
        return replace(board, role="build" if options.build_only else "both", builds_for=builds_for)

    def name_suffix(self, options: Options) -> str:
        return "-builder" if options.build_only else ""

    def throttling(self) -> Throttling:
        return Throttling()

    def _board(self, options: Options) -> Board:
        if host_arch() not in INSTRUCTION_SETS:
            raise InputError(f"a board needs a 64-bit x86 or ARM system, and this one is {host_arch()}")
        return Board(host_target(), usable_cpus(), memory_bytes(), hardware=describe(allowed_cpus()))


def linkable() -> tuple[str, ...]:
    """The architectures that this machine has a C compiler for."""
    found = []
    for arch in INSTRUCTION_SETS:
        with contextlib.suppress(RagtuneError):
            c_compiler(arch)
            found.append(arch)
    return tuple(found)


def describe(cpus: Collection[int], root: Path = ROOT) -> str:
    """Such as `Radxa ROCK 5B: 4 × cortex-a76 (big), with asimddp; not used: 4 × cortex-a55`."""
    target, clusters = host_target(root, cpus), host_clusters(root)
    used = fastest_cluster(cpus, root)
    text = f"{len(used.cpus & set(cpus))} × {used.name}" if used else f"{len(cpus)} × {target.model}"
    if len(clusters) > 1:
        text += " (big)" if used == clusters[0] else " (little)" if used == clusters[-1] else " (middle)"
    text += f", with {', '.join(target.extensions)}" if target.extensions else ""
    if others := [f"{len(cluster.cpus)} × {cluster.name}" for cluster in clusters if cluster != used]:
        text += f"; not used: {', '.join(others)}"
    if used and not used.arm_core:
        text = f"{target.model}: {text}"
    with contextlib.suppress(OSError):
        board = (root / "proc/device-tree/model").read_text(errors="replace")
        text = f"{''.join(filter(str.isprintable, board))[:100]}: {text}"
    return text
