"""A whole model under qemu: the runtime's own tables and its one native call, with their memory in the guest."""

from __future__ import annotations

import contextlib
import functools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ragtune.runtime.arm import Core
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors.cpu.convention import idle_frame
from ragtune.runtime.model import CallSequence, Model
from ragtune.runtime.model_bundle import LooseModel, ModelReader
from ragtune.runtime.sequence import Buffer, KernelSequence, LoadedKernel
from workers.devices.emulated.guest import NO_SCRATCH, Guest

_SYMBOLS = ("ragtune_run", "ragtune_pack", "ragtune_chunks", "ragtune_pool", "ragtune_use_pool")


class EmulatedModel(Model):
    """Each of its kernels has one library, which is the one to run."""

    def __init__(self, source: LooseModel, threads: int, core: Core) -> None:
        self._core = core
        super().__init__(source, threads)

    def _sequence(self, reader: ModelReader, threads: int | None, device: str) -> CallSequence:
        return _GuestSequence(Guest(self._core), reader, threads)


class _GuestKernel:
    def __init__(self, guest: Guest, bundle: Bundle) -> None:
        (self.library,), self.signature = bundle.manifest.libraries, bundle.manifest.signature
        self._symbols = dict(zip(_SYMBOLS, guest.load(bundle.binaries[self.library.digest], *_SYMBOLS), strict=True))

    def symbol(self, name: str) -> int:
        return self._symbols[name]


def _bytes_of(buffer: Buffer) -> memoryview:
    return np.asarray(buffer).reshape(-1).view(np.uint8).data


class _GuestSequence(KernelSequence):
    def __init__(self, guest: Guest, reader: ModelReader, threads: int | None) -> None:
        self._guest, self._block = guest, NO_SCRATCH
        super().__init__(reader, threads)

    def open(self, bundle: Bundle, threads: int | None, device: str) -> LoadedKernel:
        return _GuestKernel(self._guest, bundle)

    def function(self, address: int) -> Callable[[int], int]:
        return functools.partial(self._guest.call, address)

    def enter(self, function: Callable[[int], int], frame: array[int]) -> None:
        self._guest.follow_affinity()
        self._block = self._guest.enter(function, frame, self._block)

    def keep(self, values: Array) -> int:
        return self._guest.put(_bytes_of(values))

    @contextlib.contextmanager
    def lending(self, written: Sequence[Buffer]) -> Iterator[Callable[[Buffer], int]]:
        copies: list[tuple[Buffer, int]] = []

        def address(buffer: Buffer) -> int:
            if not len(buffer):
                return 0
            copies.append((buffer, self._guest.put(_bytes_of(buffer))))
            return copies[-1][1]

        yield address
        for buffer, copy in copies:
            if any(buffer is each for each in written):
                self._guest.read(copy, _bytes_of(buffer))
            self._guest.free(copy)

    def pack(self, calls: Sequence[tuple[LoadedKernel, Callable[[], Mapping[str, Array]]]]) -> Iterator[int]:
        for kernel, read in calls:
            with self.lending(()) as address:
                frame = idle_frame(kernel.signature, {name: address(each) for name, each in read().items()})
                packed, _ = self._guest.enter(self.function(kernel.symbol("ragtune_pack")), frame, NO_SCRATCH)
            yield packed
