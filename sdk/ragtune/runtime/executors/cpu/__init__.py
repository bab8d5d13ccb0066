"""Running a bundle's shared library on this machine's CPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors import find_executor, unknown_device
from ragtune.runtime.executors.base import Executor
from ragtune.runtime.executors.cpu.convention import POOL_THREADS
from ragtune.runtime.executors.cpu.executable import CpuExecutable
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import INSTRUCTION_SETS, Target, host_flags, host_target, usable_cpus


def thread_count(asked: int | None, tuned: int) -> int:
    return min(int(asked or min(tuned, usable_cpus())), POOL_THREADS)


def preference(library: Library, foreign: bool) -> tuple[int, ...]:
    """The least is best: this device class's library; failing that, the best instructions, and then measured times."""
    target, order = library.target, list(INSTRUCTION_SETS.get(library.target.arch, ()))
    isa = order.index(target.isa) if target.isa in order else len(order)
    guessed = library.provenance.get("timing", "measured") != "measured"
    return foreign, isa, target.is_baseline, -len(library.flags) if foreign else 0, guessed


class CpuExecutor(Executor):
    name, title, suffix, format_version = "cpu", "a CPU", "so", 1
    takes_threads = True
    sequence = "ragtune.runtime.sequence:KernelSequence"

    def target(self, device: str) -> Target:
        if ":" in device:
            raise unknown_device(device)
        return host_target()

    def baseline(self, target: Target) -> Target | None:
        sets = INSTRUCTION_SETS.get(target.arch)
        return Target(arch=target.arch, isa=list(sets)[-1]) if sets else None

    def load(self, bundle: Bundle, library: Library, device: str, threads: int | None) -> CpuExecutable:
        binary = bundle.binaries[library.digest]
        return CpuExecutable(bundle.manifest.signature, library, binary, thread_count(threads, library.threads))

    def runs(self, bundle: Bundle, library: Library, here: Target) -> bool:
        fits = library.target.arch == here.arch and host_flags().issuperset(library.flags)
        return super().runs(bundle, library, here) and sys.platform == "linux" and fits

    def _rank(self, library: Library, here: Target, threads: int | None) -> tuple[int, ...]:
        distance = abs(library.threads - threads) if threads else 0
        return *preference(library, foreign=library.target.model != here.model), distance

    def _refusal(self, libraries: Sequence[Library], here: Target) -> str:
        backends = sorted({library.target.backend for library in libraries})
        if self.name not in backends:
            devices = [getattr(find_executor(backend), "device_hint", None) or backend for backend in backends]
            advice = " or ".join(f"device={device!r}" for device in devices)
            return f"{super()._refusal(libraries, here)}, so load it with {advice}"
        built_for = ", ".join(sorted({_described(library.target) for library in libraries}))
        return f"this {sys.platform} {here.arch} CPU: it is for Linux {built_for}"

    def _shortfall(self, libraries: Sequence[Library], here: Target) -> str:
        lacking = {flag for library in libraries for flag in library.flags} - host_flags()
        return f"this CPU lacks {', '.join(sorted(lacking))}"


def _described(target: Target) -> str:
    return f"{target.arch} {target.isa}" + ("" if target.model == "generic" else f" ({target.model})")


EXECUTOR = CpuExecutor()
