"""A CPU as a board."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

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
from tuner.backends.cpu.linker import c_compiler
from workers import emulation
from workers.probe import Device, memory_bytes

if TYPE_CHECKING:
    from workers.measuring.messages import Task
    from workers.measuring.runner import Candidate


def probe(name: str) -> Device:
    if host_arch() not in INSTRUCTION_SETS:
        raise InputError(f"a board needs a 64-bit x86 or ARM system, and this one is {host_arch()}")
    hardware = describe(allowed_cpus())
    return Device(name, host_target(), usable_cpus(), memory_bytes(), hardware=hardware, builds_for=linkable())


def candidate(task: Task, bundle: bytes) -> Candidate:
    from workers.emulation.candidate import EmulatedCandidate
    from workers.measuring.native import NativeCandidate

    return (EmulatedCandidate if emulation.core_of(task.target) else NativeCandidate)(task, bundle)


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
