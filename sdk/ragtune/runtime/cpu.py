"""The CPU runner: picks a library, loads it, and calls it.

Calling convention 1. A library exports three C functions. The first two take a frame of 64-bit integers:

    threads, segments, scratch address, scratch bytes, packed address,
    then the addresses of the outputs, the inputs and the offsets (int64), and the sizes, in the signature's order

    ragtune_run(frame)   returns 0, or the scratch bytes that it needs, having done nothing.
                         With a packed address of 0 it packs the constants into scratch first.
    ragtune_pack(frame)  packs the constants into scratch, and returns as above.
    ragtune_stop()       ends the library's threads.

A model also uses ragtune_sequence, ragtune_pool and ragtune_use_pool: see sequence.py.
"""

from __future__ import annotations

import _ctypes
import ctypes
import re
import sys
import warnings
import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import Library
from ragtune.runtime.memory import address_of, allocate
from ragtune.runtime.native import open_library
from ragtune.runtime.target import INSTRUCTION_SETS, Target, host_arch, host_flags, host_target, usable_cpus

THREADS, SEGMENTS, SCRATCH, SCRATCH_BYTES, PACKED, ARGUMENTS = range(6)
POOL_THREADS = 256
"""The room in the pool of every library of this calling convention (pool.h). A larger count runs on this many."""
_NO_SCRATCH = (np.empty(0, np.uint8), 0)


def thread_count(asked: int | None, tuned: int) -> int:
    return min(int(asked or min(tuned, usable_cpus())), POOL_THREADS)


def runs_here(library: Library) -> bool:
    return sys.platform == "linux" and library.target.arch == host_arch() and host_flags().issuperset(library.flags)


def pick_library(libraries: Sequence[Library], threads: int | None) -> Library:
    """This device class's library; failing that, the best instructions that run here, and then measured times."""
    arch, usable = host_arch(), [library for library in libraries if runs_here(library)]
    if not usable:
        raise BundleError(
            f"nothing in this bundle runs on this {sys.platform} {arch} CPU: it is for Linux {_built_for(libraries)}"
        )
    order, here = list(INSTRUCTION_SETS.get(arch, ())), host_target()

    def rank(library: Library) -> tuple[int, ...]:
        isa = order.index(library.target.isa) if library.target.isa in order else len(order)
        distance = abs(library.threads - threads) if threads else 0
        foreign, guessed = (
            library.target.model != here.model,
            library.provenance.get("timing", "measured") != "measured",
        )
        return foreign, isa, library.target.is_baseline, -len(library.flags) if foreign else 0, guessed, distance

    chosen = min(usable, key=rank)
    chosen.check_calling_convention()
    ours = [library for library in libraries if library.target.arch == arch]
    if chosen.target.is_baseline and len(usable) < len(ours):
        lacking = sorted({flag for library in ours for flag in library.flags} - host_flags())
        message = f"this CPU lacks {', '.join(lacking)}, so the bundle's slower baseline library is used"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return chosen


def _built_for(libraries: Sequence[Library]) -> str:
    def name(target: Target) -> str:
        return f"{target.arch} {target.isa}" + ("" if target.model == "generic" else f" ({target.model})")

    return ", ".join(sorted({name(library.target) for library in libraries}))


class Scratch:
    """Blocks of scratch memory. A call takes one, so that calls can overlap."""

    def __init__(self) -> None:
        self.idle: list[tuple[Array, int]] = []
        """Each with its address."""

    def call(self, function: Callable[[int], int], frame: array[int]) -> None:
        """Call it until it has as much scratch as it asks for."""
        try:
            block, address = self.idle.pop()
        except IndexError:
            block, address = _NO_SCRATCH
        while True:
            frame[SCRATCH], frame[SCRATCH_BYTES] = address, len(block)
            if not (needed := function(frame.buffer_info()[0])):
                break
            spare = needed // 8 if address else 0  # a batch was longer than any before, and the next may be too
            del block
            block = allocate((needed + spare,), np.dtype(np.uint8))
            address = address_of(block)
        self.idle.append((block, address))


class CpuRunner:
    def __init__(self, binary: bytes) -> None:
        try:
            library = open_library(binary)
        except OSError as error:
            reason = re.sub(r"^/proc/self/fd/\S+ ", "", str(error))
            raise BundleError(f"the bundle's library does not load here: {reason}") from None
        try:
            self._run, self._pack, stop = library.ragtune_run, library.ragtune_pack, library.ragtune_stop
        except AttributeError:
            _close(library, lambda: None)
            raise BundleError("the bundle's library is not a ragtune kernel: it lacks the entry points") from None
        for function in (self._run, self._pack):
            function.argtypes, function.restype = (ctypes.c_void_p,), ctypes.c_int64
        # At exit a daemon thread may still be inside the library, so it is left loaded.
        weakref.finalize(self, _close, library, stop).atexit = False
        self._library = library
        self._scratch = Scratch()

    def run(self, frame: array[int]) -> None:
        self._scratch.call(self._run, frame)

    def symbol(self, name: str) -> int:
        """The address of a function, which holds for as long as this runner lives."""
        try:
            return ctypes.cast(self._library[name], ctypes.c_void_p).value or 0
        except AttributeError:
            raise BundleError(f"a library has no {name}: tune it again") from None

    def pack(self, frame: array[int]) -> Array:
        scratch = Scratch()
        scratch.call(self._pack, frame)
        return scratch.idle[0][0]


def _close(library: ctypes.CDLL, stop: Callable[[], object]) -> None:
    stop()
    _ctypes.dlclose(library._handle)
