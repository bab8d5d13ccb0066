"""A machine's kinds of core: ARM's big and little ones, and Intel's performance and efficiency cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ragtune.runtime import arm
from ragtune.runtime.system_files import CPU_FOLDER, cpu_list, read_number, read_text

PERFORMANCE_CORE = "P-core"
_INTEL_KINDS = {"cpu_core": PERFORMANCE_CORE, "cpu_atom": "E-core", "cpu_lowpower": "low-power E-core"}
"""By the folder in /sys/devices that lists a hybrid CPU's cores of that kind, fastest first."""


@dataclass(frozen=True)
class Cluster:
    """The CPUs of one kind of core."""

    name: str
    cpus: frozenset[int]
    arm_core: arm.Core | None = None


def clusters_of(processors: Sequence[Mapping[str, str]], root: Path) -> list[Cluster]:
    """Fastest first. `processors` are the entries of /proc/cpuinfo. An x86 CPU with one kind of core has none."""
    return _intel_clusters(root) or _arm_clusters(processors, root)


def _intel_clusters(root: Path) -> list[Cluster]:
    listed = {name: read_text(root / "sys/devices" / folder / "cpus") for folder, name in _INTEL_KINDS.items()}
    return [Cluster(name, frozenset(cpus)) for name, text in listed.items() if (cpus := cpu_list(text))]


def _arm_clusters(processors: Sequence[Mapping[str, str]], root: Path) -> list[Cluster]:
    def speed(cluster: Cluster) -> tuple[int, ...]:
        # Where the kernel says neither, little cores are usually numbered first.
        names = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
        known = (max(read_number(root / CPU_FOLDER / f"cpu{cpu}" / name) for cpu in cluster.cpus) for name in names)
        return *known, max(cluster.cpus)

    clusters = [Cluster(core.name, frozenset(cpus), core) for core, cpus in arm.cpus_by_core(processors).items()]
    return sorted(clusters, key=speed, reverse=True)
