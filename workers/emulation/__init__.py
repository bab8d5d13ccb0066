"""An ARM board under qemu. It runs the real binaries, so its checks count. Its times are qemu's, and say so."""

from __future__ import annotations

from dataclasses import replace

from ragtune.errors import InputError
from ragtune.runtime.arm import CORES, Core
from ragtune.runtime.target import EMULATED, Target
from workers.emulation.guest import Guest
from workers.probe import Device

_BY_NAME = {core.name: core for core in CORES.values()}


def target_of(name: str) -> Target:
    if name not in _BY_NAME:
        raise InputError(f"there is no core {name!r} to emulate: the choices are {', '.join(sorted(_BY_NAME))}")
    core = _BY_NAME[name]
    return Target(
        arch="aarch64",
        isa="neon",
        extensions=core.features,
        model=EMULATED + name,
        l1_bytes=core.l1_bytes,
        l2_bytes=core.l2_bytes,
    )


def core_of(target: Target) -> Core | None:
    """None unless the target is an emulated one."""
    return _BY_NAME.get(target.model.removeprefix(EMULATED)) if target.is_emulated else None


def emulated(host: Device, name: str) -> Device:
    """Raises a RagtuneError that says what to install, unless a program runs under qemu here."""
    target = target_of(name)
    with Guest(_BY_NAME[name]) as guest:
        guest.free(guest.allocate(1))
    return replace(host, target=target, timing="emulated", hardware=f"{name} under qemu, on {host.hardware}")
