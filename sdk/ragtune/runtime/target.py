"""What a library is built for, and what this machine is."""

from __future__ import annotations

import functools
import os
import platform
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, SerializerFunctionWrapHandler, model_serializer

from ragtune.errors import InputError
from ragtune.runtime import arm
from ragtune.runtime.clusters import PERFORMANCE_CORE, Cluster, clusters_of
from ragtune.runtime.control_groups import within_cpu_quota
from ragtune.runtime.executors import find_executor
from ragtune.runtime.system_files import CPU_FOLDER, read_text
from ragtune.validation import AtMost, Counted

# Instruction sets, best first, with the /proc/cpuinfo flags that each needs. The last is the baseline.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx512": ("avx2", "fma", "f16c", "bmi2", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
        "avx2": ("avx2", "fma", "f16c", "bmi2"),
        "sse2": (),
    },
    "aarch64": {"neon": ()},
}
EXTENSIONS = ("avx512_bf16", "avx512_vnni", "avx_vnni", *arm.FEATURES)
EMULATED = "emulated "
"""It starts a model's name, so the class differs from any real board's, and carries the word wherever it shows."""
ROOT = Path("/")


class Target(Counted):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: str = "cpu"
    arch: str
    isa: str
    extensions: Annotated[tuple[str, ...], AtMost(100)] = ()
    model: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    block_threads: int = 0
    shared_bytes: int = 0
    """The limits of a GPU's block."""

    @model_serializer(mode="wrap")
    def _without_unused_limits(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So a release that knows no GPU still reads a CPU's bundle."""
        return {k: v for k, v in serialize(self).items() if v or k not in ("block_threads", "shared_bytes")}

    @property
    def device_class(self) -> str:
        """Boards of one class share results. It is safe as a queue's or a file's name."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.isa}".lower()).strip("-")

    @property
    def is_emulated(self) -> bool:
        return self.model.startswith(EMULATED)

    @property
    def is_baseline(self) -> bool:
        executor = find_executor(self.backend)
        return executor is not None and self == executor.baseline(self)

    def baseline(self) -> Target:
        """The target that every device of this architecture can run."""
        baseline: Target | None = find_executor(self.backend).baseline(self)
        if baseline is None:
            raise InputError(f"there is no baseline for {self.arch}")
        return baseline


@functools.cache
def _processors(root: Path) -> list[dict[str, str]]:
    """The entries of /proc/cpuinfo. There is at least one, which may be empty."""
    blocks = [
        [line.partition(":") for line in block.splitlines()] for block in read_text(root / "proc/cpuinfo").split("\n\n")
    ]
    return [{name.strip().lower(): value.strip() for name, _, value in block} for block in blocks]


def host_arch() -> str:
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    # The 32-bit Raspberry Pi OS has a 64-bit kernel, which is what `machine` tells of.
    return machine if sys.maxsize > 1 << 32 else {"aarch64": "armv7l", "x86_64": "i686"}.get(machine, machine)


def host_flags(root: Path = ROOT) -> frozenset[str]:
    info = _processors(root)[0]
    return frozenset(info.get("flags", info.get("features", "")).split())


@functools.cache
def host_clusters(root: Path = ROOT) -> list[Cluster]:
    return clusters_of(_processors(root), root)


def fastest_cluster(cpus: Collection[int], root: Path = ROOT) -> Cluster | None:
    """The fastest kind of core among these CPUs."""
    clusters = host_clusters(root)
    return next((each for each in clusters if each.cpus.intersection(cpus)), clusters[0] if clusters else None)


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def host_target(root: Path = ROOT, cpus: Collection[int] | None = None) -> Target:
    """With big and little cores, the fastest kind among `cpus`, by default those that this process may use."""
    arch, flags, info = host_arch(), host_flags(root), _processors(root)[0]
    sets = INSTRUCTION_SETS.get(arch, {"unknown": ()})
    model, caches = arch, (32 << 10, 512 << 10)
    cluster = fastest_cluster(cpus or allowed_cpus(), root)
    if cluster and cluster.arm_core:
        model, caches = arm.model_of(cluster.arm_core, flags), (cluster.arm_core.l1_bytes, cluster.arm_core.l2_bytes)
    elif "model name" in info and "cpu family" in info:
        # Virtual machines give several generations one name, so the numbers are part of it.
        name = re.sub(r"\((r|tm)\)|\b(cpu|processor)\b|@.*", "", info["model name"], flags=re.IGNORECASE)
        model = f"{' '.join(name.split())} f{info['cpu family']} m{info.get('model', '0')}"
        if cluster and cluster.name != PERFORMANCE_CORE:
            model += f" {cluster.name}"
    folder = root / CPU_FOLDER / f"cpu{min(cluster.cpus) if cluster else 0}" / "cache"
    return Target(
        arch=arch,
        isa=next(isa for isa, needs in sets.items() if flags.issuperset(needs)),
        extensions=tuple(name for name in EXTENSIONS if name in flags),
        model=model,
        l1_bytes=_cache_bytes(folder, 1) or caches[0],
        l2_bytes=_cache_bytes(folder, 2) or caches[1],
    )


def usable_cpus(root: Path = ROOT) -> int:
    """The CPUs that this process may use: its affinity, capped by the quota of its container or its service."""
    return within_cpu_quota(len(allowed_cpus()), root)


def _cache_bytes(caches: Path, level: int) -> int:
    for folder in caches.glob("index*"):
        if read_text(folder / "level") == str(level) and read_text(folder / "type") != "Instruction":
            size = re.fullmatch(r"(\d+)([KM])", read_text(folder / "size"))
            if size:
                return int(size[1]) << (10 if size[2] == "K" else 20)
    return 0
