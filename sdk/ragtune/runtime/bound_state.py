"""Reading back what `bind` left on a device, and putting it into another executable of the same library.

A kernel keeps no copy of a weight that it reads only in packed form, so that form is what a pickle holds.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array, dtype_named
from ragtune.runtime.executors.base import Executable
from ragtune.runtime.executors.cpu.executable import CpuExecutable
from ragtune.runtime.executors.fpga.driver import DeviceWeights
from ragtune.runtime.executors.fpga.executor import FpgaExecutable
from ragtune.runtime.executors.gpu.device import GpuTensor
from ragtune.runtime.executors.gpu.executor import GpuExecutable
from ragtune.runtime.memory import address_of
from ragtune.runtime.sequence import packed_bytes

_PACKED_ALIGNMENT = 64


@dataclass(frozen=True)
class BoundState:
    arrays: dict[str, Array]
    """The bound inputs that are still there as they were given."""
    packed: Any
    """The packed weights, which only the library that packed them can read. None if there are none."""


@functools.singledispatch
def read_state(executable: Executable, skipped: frozenset[str]) -> BoundState:
    """The `skipped` inputs are left out."""
    raise InputError(f"a bound kernel for {executable} cannot be pickled: pickle it unbound, and bind after")


@functools.singledispatch
def write_packed(executable: Executable, packed: Any) -> None:
    """Into an executable that has just been bound to placeholders, and that nothing else uses yet."""
    raise InputError(f"a kernel for {executable} cannot take packed weights")


def _kept(executable: Executable, skipped: frozenset[str]) -> dict[str, Array]:
    return {name: values for name, values in executable.constants.items() if name not in skipped}


def _cpu_packed(executable: CpuExecutable) -> Array | None:
    """The block also holds the scratch that packing used."""
    if (block := executable._packed) is None:
        return None
    start = -address_of(block) % _PACKED_ALIGNMENT
    return block[start : start + packed_bytes(executable)]


@read_state.register
def _read_cpu(executable: CpuExecutable, skipped: frozenset[str]) -> BoundState:
    return BoundState(_kept(executable, skipped), _cpu_packed(executable))


@write_packed.register
def _write_cpu(executable: CpuExecutable, packed: Any) -> None:
    destination = _cpu_packed(executable)
    assert destination is not None
    destination[:] = packed


@read_state.register
def _read_gpu(executable: GpuExecutable, skipped: frozenset[str]) -> BoundState:
    with executable.device.queue(executable.stream) as queue:

        def download(tensor: GpuTensor) -> Array:
            values = np.empty(tensor.shape, dtype_named(tensor.dtype))
            queue.download(tensor, values)
            return values

        views = {name: queue.view(name, value) for name, (value, _) in executable.viewed.items()}
        arrays = {name: download(each) for name, each in (executable.resident | views).items() if name not in skipped}
        packed = {key: download(each) for key, each in sorted((executable.packed or {}).items())}
    return BoundState(arrays, packed or None)


@write_packed.register
def _write_gpu(executable: GpuExecutable, packed: Any) -> None:
    with executable.device.queue(executable.stream) as queue:
        executable.packed = {key: queue.upload(values) for key, values in packed.items()}
        queue.wait()


@read_state.register
def _read_fpga(executable: FpgaExecutable, skipped: frozenset[str]) -> BoundState:
    return BoundState(_kept(executable, skipped), executable.loaded and executable.loaded[0])


@write_packed.register
def _write_fpga(executable: FpgaExecutable, packed: Any) -> None:
    executable.loaded = None  # The placeholders leave the device's memory first.
    executable.loaded = packed, DeviceWeights(executable.device, executable.design, packed)
