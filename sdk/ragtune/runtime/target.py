"""What a library is built for, and what this machine is."""

from __future__ import annotations

import functools
import math
import os
import platform
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict

# Instruction sets, best first, with the /proc/cpuinfo flags that each needs. The last is the baseline.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx512": ("avx2", "fma", "f16c", "bmi2", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
        "avx2": ("avx2", "fma", "f16c", "bmi2"),
        "sse2": (),
    },
    "aarch64": {"neon": ()},
}
EXTENSIONS = ("avx512_bf16", "avx512_vnni", "avx_vnni", "asimddp")


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backend: str = "cpu"
    arch: str
    isa: str
    extensions: tuple[str, ...] = ()
    model: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def device_class(self) -> str:
        """Boards of one class share results. It is safe as a queue's or a file's name."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.model} {self.isa}".lower()).strip("-")

    @property
    def is_baseline(self) -> bool:
        return self.arch in INSTRUCTION_SETS and self == self.baseline()

    def baseline(self) -> Target:
        """The target that every CPU of this architecture can run."""
        return Target(arch=self.arch, isa=list(INSTRUCTION_SETS[self.arch])[-1])


@functools.cache
def _cpuinfo() -> dict[str, str]:
    fields: dict[str, str] = {}
    for line in _read("/proc/cpuinfo").split("\n\n")[0].splitlines():
        name, _, value = line.partition(":")
        fields[name.strip().lower()] = value.strip()
    return fields


def host_arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def host_flags() -> frozenset[str]:
    info = _cpuinfo()
    return frozenset(info.get("flags", info.get("features", "")).split())


def host_target() -> Target:
    arch, flags, info = host_arch(), host_flags(), _cpuinfo()
    sets = INSTRUCTION_SETS.get(arch, {"unknown": ()})
    if "model name" in info and "cpu family" in info:
        # Virtual machines give several generations one name, so the numbers are part of it.
        name = re.sub(r"\((r|tm)\)|\b(cpu|processor)\b|@.*", "", info["model name"], flags=re.IGNORECASE)
        model = f"{' '.join(name.split())} f{info['cpu family']} m{info.get('model', '0')}"
    else:
        model = f"{arch} {info.get('cpu implementer', '')} {info.get('cpu part', '')}".strip()
    return Target(
        arch=arch,
        isa=next(isa for isa, needs in sets.items() if flags.issuperset(needs)),
        extensions=tuple(name for name in EXTENSIONS if name in flags),
        model=model,
        l1_bytes=_cache_bytes(1) or 32 << 10,
        l2_bytes=_cache_bytes(2) or 512 << 10,
    )


def usable_cpus() -> int:
    """The CPUs that this process may use: its affinity, capped by a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _read("/sys/fs/cgroup/cpu.max").split() or [
        _read("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
        _read("/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
    ]
    if all(part.isdigit() for part in quota):
        count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return max(count, 1)


def _cache_bytes(level: int) -> int:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if _read(folder / "level") == str(level) and _read(folder / "type") != "Instruction":
            size = re.fullmatch(r"(\d+)([KM])", _read(folder / "size"))
            if size:
                return int(size[1]) << (10 if size[2] == "K" else 20)
    return 0


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
