"""The registry of executors: one for each back end whose libraries can run here. base.py says what one does.

A target and a manifest ask the registry too, so it imports neither.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Collection
from typing import Any

from ragtune.errors import InputError

EXECUTORS = {
    "cpu": "ragtune.runtime.executors.cpu:EXECUTOR",
    "cuda": "ragtune.runtime.executors.gpu.executor:CUDA_EXECUTOR",
    "opencl": "ragtune.runtime.executors.gpu.executor:OPENCL_EXECUTOR",
    "fpga": "ragtune.runtime.executors.fpga.executor:EXECUTOR",
}
_resolve = functools.cache(pkgutil.resolve_name)


def find_executor(backend: str) -> Any:
    """None if there is no such back end here. A bundle may hold its library beside others that do run."""
    return _resolve(EXECUTORS[backend]) if backend in EXECUTORS else None


def unknown_device(device: object) -> InputError:
    names = ", ".join(map(repr, EXECUTORS))
    return InputError(f"device must be {names}, or a GPU such as 'cuda:0' or 'opencl:0', not {device!r}")


def usual_backend(backends: Collection[str]) -> str:
    """Of a bundle's back ends, the one to use when none is named: the CPU, if it is among them."""
    return "cpu" if "cpu" in backends else next(iter(backends))


def device_for(device: str, backends: Collection[str]) -> str:
    """The device that runs a bundle of these back ends. The CPU also stands for a simulator, which runs on it."""
    if device == "cpu" and len(backends) == 1:
        (backend,) = backends
        if backend in EXECUTORS and find_executor(backend).device_hint is None:
            return backend
    return device
