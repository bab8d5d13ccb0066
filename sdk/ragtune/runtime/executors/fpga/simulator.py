"""The transport to a design's RTL, compiled by Verilator with a model of its memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import weakref
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Literal

import numpy as np

from ragtune.errors import BundleError, RagtuneError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.image import FpgaImage
from ragtune.runtime.executors.fpga.isa import Register
from ragtune.runtime.native import open_library
from ragtune.runtime.target import host_arch

MEMORY_BYTES = 1 << 30
_BASE = 0x1000_0000
_SLICE_CYCLES = 200_000
"""Python sees signals between slices."""
_FUNCTIONS = {
    "open": (c_void_p, c_void_p, c_uint32, c_uint64, c_uint32),
    "close": (None, c_void_p),
    "stall": (None, c_void_p, c_uint32, c_uint64),
    "read": (c_uint32, c_void_p, c_uint32),
    "write": (None, c_void_p, c_uint32, c_uint32),
    "run": (c_int, c_void_p, c_uint64),
    "violation": (c_char_p, c_void_p),
    "written": (None, c_void_p, c_void_p),
}


@functools.cache
def _library(binary: bytes) -> ctypes.CDLL:
    """It stays loaded: C++ with thread-local objects cannot be unloaded safely."""
    try:
        library = open_library(binary)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(library, f"simulator_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise BundleError(f"the bundle's simulator does not load here: {error}") from None
    return library


class Simulator:
    """The GIL is free while it runs. Its clock stands still between calls."""

    timing: Literal["measured", "simulated"] = "simulated"

    def __init__(self, image: FpgaImage, memory: Array | None = None, base: int = _BASE) -> None:
        if image.design.host != host_arch():
            raise BundleError(f"the bundle's simulator was compiled for {image.design.host}, and this is {host_arch()}")
        if memory is None:
            memory = np.frombuffer(mmap.mmap(-1, MEMORY_BYTES, mmap.MAP_PRIVATE), np.uint64)
        self.memory, self.base, self._library = memory, base, _library(image.simulator)
        self._handle = self._library.simulator_open(
            memory.ctypes.data, base, memory.nbytes, image.design.memory_latency
        )
        weakref.finalize(self, self._library.simulator_close, self._handle).atexit = False

    def stall(self, share: float, seed: int = 0) -> None:
        """From now on, each of the memory's five channels is busy in this share of cycles, at random."""
        self._library.simulator_stall(self._handle, round(share * 256), seed)

    def read(self, register: Register) -> int:
        return int(self._library.simulator_read(self._handle, register))

    def write(self, register: Register, value: int) -> None:
        self._library.simulator_write(self._handle, register, value)

    def wait(self, ticket: int, most_cycles: int) -> bool:
        for _ in range(0, most_cycles, _SLICE_CYCLES):
            idle = self._library.simulator_run(self._handle, _SLICE_CYCLES)
            if violation := self._library.simulator_violation(self._handle):
                raise RagtuneError(f"the accelerator broke a rule of AXI: {violation.decode()}")
            if idle:
                return self.read(Register.FINISHED) == ticket
        return False

    def written(self) -> tuple[int, int]:
        """Since this was last asked: the bytes that the device wrote, and the span from the lowest to the highest."""
        counts = (c_uint64 * 2)()
        self._library.simulator_written(self._handle, counts)
        return counts[0], counts[1]
