"""Calling convention 1, by which a CPU's library is called.

A library exports three C functions. The first two take a frame of 64-bit integers:

    threads, segments, scratch address, scratch bytes, packed address,
    then the addresses of the outputs, the inputs and the offsets (int64), and the sizes, in the signature's order

    ragtune_run(frame)   returns 0, or the scratch bytes that it needs, having done nothing.
                         With a packed address of 0 it packs the constants into scratch first.
    ragtune_pack(frame)  packs the constants into scratch, and returns as above.
    ragtune_stop()       ends the library's threads.

An array is dense and has its argument's dtype; a bool is a byte. A scalar is an array with no dimensions.

A model also uses ragtune_chunks or ragtune_sequence, ragtune_pool and ragtune_use_pool: see runtime/sequence.py.
"""

from __future__ import annotations

import _ctypes
import ctypes
import re
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime.arrays import Array
from ragtune.runtime.manifest import Signature
from ragtune.runtime.memory import address_of, allocate
from ragtune.runtime.native import open_library

THREADS, SEGMENTS, SCRATCH, SCRATCH_BYTES, PACKED, ARGUMENTS = range(6)
POOL_THREADS = 256
"""The room in the pool of every library of this calling convention (pool.h). A larger count runs on this many."""
PACKED_ALIGNMENT = 64
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_NO_SCRATCH = (np.empty(0, np.uint8), 0)


def make_frame(
    *,
    threads: int,
    segments: int = 0,
    packed: int = 0,
    outputs: Iterable[int],
    inputs: Iterable[int],
    offsets: Iterable[int],
    sizes: Iterable[int] = (),
) -> array[int]:
    """`Scratch.call` fills in the scratch."""
    return array("q", [threads, segments, 0, 0, packed, *outputs, *inputs, *offsets, *sizes])


def idle_frame(signature: Signature, addresses: Mapping[str, int], threads: int = 1, packed: int = 0) -> array[int]:
    """A frame with no batch, as packing takes. It has the addresses of the inputs that are given."""
    return make_frame(
        threads=threads,
        packed=packed,
        outputs=[0] * len(signature.outputs),
        inputs=[addresses.get(each.name, 0) for each in signature.inputs],
        offsets=[0] * len(signature.offsets),
        sizes=[0] * len(signature.sizes),
    )


def packed_bytes(signature: Signature, pack_address: int) -> int:
    """A kernel asks for that much more scratch when it has to pack its weights itself."""
    pack, unpacked, packed = FUNCTION(pack_address), idle_frame(signature, {}), idle_frame(signature, {}, packed=1)
    return int(pack(unpacked.buffer_info()[0]) - pack(packed.buffer_info()[0]))


def argument_slots(signature: Signature) -> tuple[dict[str, int], dict[str, int]]:
    """The places in a frame of the inputs and offsets, and of the sizes, whose names may be an input's too."""
    arrays = [*(argument.name for argument in signature.inputs), *signature.offsets]
    first = ARGUMENTS + len(signature.outputs)
    return (
        {name: slot for slot, name in enumerate(arrays, first)},
        {name: slot for slot, name in enumerate(signature.sizes, first + len(arrays))},
    )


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

    @property
    def scratch_bytes(self) -> int:
        """What is kept from the calls so far."""
        return sum(len(block) for block, _ in self._scratch.idle)

    def symbol(self, name: str) -> int:
        """The address of a function, which holds for as long as this runner lives."""
        try:
            return ctypes.cast(self._library[name], ctypes.c_void_p).value or 0
        except AttributeError:
            raise BundleError(f"a library has no {name}: tune it again") from None

    def pack(self, frame: array[int]) -> Array:
        """What packing leaves unwritten is 0, so equal weights give equal bytes, and a pickle holds no stray ones."""
        block, scratch = allocate((self._pack(frame.buffer_info()[0]),), np.dtype(np.uint8)), Scratch()
        block[...] = 0
        scratch.idle.append((block, address_of(block)))
        scratch.call(self._pack, frame)
        return scratch.idle[0][0]


def _close(library: ctypes.CDLL, stop: Callable[[], object]) -> None:
    stop()
    _ctypes.dlclose(library._handle)
