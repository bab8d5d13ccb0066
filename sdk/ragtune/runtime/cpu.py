"""The CPU runner: picks a library, loads it, and calls it.

Calling convention 1. A library exports three C functions. The first two take a frame of 64-bit integers:

    threads, segments, scratch address, scratch bytes, packed address,
    then the addresses of the outputs, the inputs and the offsets (int64), and the sizes, in the signature's order

    ragtune_run(frame)   returns 0, or the scratch bytes that it needs, having done nothing.
                         With a packed address of 0 it packs the constants into scratch first.
    ragtune_pack(frame)  packs the constants into scratch, and returns as above.
    ragtune_stop()       ends the library's threads.
"""

from __future__ import annotations

import _ctypes
import ctypes
import os
import sys
import warnings
import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import CALLING_CONVENTION, Library
from ragtune.runtime.memory import address_of, allocate
from ragtune.runtime.target import INSTRUCTION_SETS, host_arch, host_flags, host_target

THREADS, SEGMENTS, SCRATCH, SCRATCH_BYTES, PACKED, ARGUMENTS = range(6)
_NO_SCRATCH = (np.empty(0, np.uint8), 0)


def pick_library(libraries: Sequence[Library], threads: int | None) -> Library:
    """This device class's library; failing that, the one with the best instructions that run here."""
    arch, flags = host_arch(), host_flags()
    built_for = ", ".join(sorted({f"{library.target.arch} {library.target.isa}" for library in libraries}))
    ours = [library for library in libraries if library.target.arch == arch and sys.platform == "linux"]
    usable = [library for library in ours if flags.issuperset(library.flags)]
    if not usable:
        raise BundleError(f"nothing in this bundle runs on this {sys.platform} {arch} CPU: it is for Linux {built_for}")
    order, here = list(INSTRUCTION_SETS.get(arch, ())), host_target()

    def rank(library: Library) -> tuple[bool, int, bool, int]:
        isa = order.index(library.target.isa) if library.target.isa in order else len(order)
        distance = abs(library.threads - threads) if threads else 0
        return library.target.model != here.model, isa, library.target.is_baseline, distance

    chosen = min(usable, key=rank)
    if chosen.calling_convention != CALLING_CONVENTION:
        raise BundleError(f"this bundle has calling convention {chosen.calling_convention}: upgrade ragtune")
    if chosen.target.is_baseline and len(usable) < len(ours):
        lacking = sorted({flag for library in ours for flag in library.flags} - flags)
        message = f"this CPU lacks {', '.join(lacking)}, so the bundle's slower baseline library is used"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return chosen


class CpuRunner:
    def __init__(self, binary: bytes) -> None:
        library, descriptor = _open(binary)
        try:
            self._run, self._pack, stop = library.ragtune_run, library.ragtune_pack, library.ragtune_stop
        except AttributeError as error:
            _close(library, descriptor, lambda: None)
            raise BundleError(f"the bundle's library is not a ragtune kernel: {error}") from None
        for function in (self._run, self._pack):
            function.argtypes, function.restype = (ctypes.c_void_p,), ctypes.c_int64
        # At exit a daemon thread may still be inside the library, so it is left loaded.
        weakref.finalize(self, _close, library, descriptor, stop).atexit = False
        self._idle: list[tuple[Array, int]] = []
        """Scratch blocks and their addresses. A call takes one, so that calls can overlap."""

    def run(self, frame: array[int]) -> None:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = _NO_SCRATCH
        self._idle.append(_call(self._run, frame, scratch))

    def pack(self, frame: array[int]) -> Array:
        return _call(self._pack, frame, _NO_SCRATCH)[0]


def _call(function: Callable[[int], int], frame: array[int], scratch: tuple[Array, int]) -> tuple[Array, int]:
    while True:
        frame[SCRATCH], frame[SCRATCH_BYTES] = scratch[1], len(scratch[0])
        needed = function(frame.buffer_info()[0])
        if not needed:
            return scratch
        block = allocate((needed,), np.dtype(np.uint8))
        scratch = block, address_of(block)


def _open(binary: bytes) -> tuple[ctypes.CDLL, int]:
    """Load from memory, which works where no folder is both writable and executable.

    The loader knows a library by its path, so the descriptor stays open until the library is unloaded.
    """
    descriptor = os.memfd_create("ragtune")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(binary)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}"), descriptor
    except OSError as error:
        os.close(descriptor)
        raise BundleError(f"the bundle's library does not load here: {error}") from None


def _close(library: ctypes.CDLL, descriptor: int, stop: Callable[[], object]) -> None:
    stop()
    _ctypes.dlclose(library._handle)
    try:
        ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_NOLOAD)
    except OSError:
        os.close(descriptor)  # only now: musl never unloads, and would take the next library for this one
