"""The registry of back ends for compiling. Nothing else in the tuner or the service knows one by name."""

from __future__ import annotations

import pkgutil

from ragtune.errors import InputError
from tuner.backends.base import Backend

__all__ = ["BACKENDS", "Backend", "backend_of", "get_backend"]

BACKENDS = {
    "cpu": "tuner.backends.cpu.backend:CpuBackend",
    "cuda": "tuner.backends.gpu.cuda.backend:CudaBackend",
    "opencl": "tuner.backends.gpu.opencl.backend:OpenClBackend",
    "fpga": "tuner.backends.fpga.backend:FpgaBackend",
}


def get_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"there is no back end {name!r}: the choices are {', '.join(BACKENDS)}")
    backend: Backend = pkgutil.resolve_name(BACKENDS[name])()
    return backend


def backend_of(device: str) -> Backend:
    """The back end of a `--backend` argument, such as `cuda:1` or `fpga:xc7z010`."""
    return get_backend(device.partition(":")[0])
