"""A model's CPU kernels and packed weights, and the one native call that runs them. sequence.c has the other side."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.executors.cpu import EXECUTOR
from ragtune.runtime.executors.cpu.convention import FUNCTION, PACKED_ALIGNMENT, Scratch, idle_frame, packed_bytes
from ragtune.runtime.manifest import Library, Signature
from ragtune.runtime.memory import address_of, allocate
from ragtune.runtime.model_bundle import ModelReader
from ragtune.runtime.parameters import Parameters
from ragtune.runtime.steps import MOST_ARGUMENTS, KernelCall

Buffer: TypeAlias = "Array | array[int]"


@dataclass(frozen=True)
class _Route:
    """The tables for making some of the calls."""

    steps: array[int]
    places: array[int]
    movable: dict[str, int]
    """Where in `places` to put the address of each tensor that a call brings."""
    by_sequence: array[int]
    """For each step, whether its kernel takes a chunk's sequences as the tokens of one segment."""


class LoadedKernel(Protocol):
    signature: Signature
    library: Library

    def symbol(self, name: str) -> int:
        """The address of a function. Raises a BundleError if the library lacks it."""


class KernelSequence:
    """Its public methods from `open` on are all that touches a library. An emulator overrides them."""

    def __init__(self, reader: ModelReader, threads: int | None, device: str = "cpu") -> None:
        self._steps = steps = reader.steps
        self._calls = {number: call for number, call in enumerate(steps.calls) if not call.accelerator}
        numbers = sorted({call.kernel for call in self._calls.values()})
        self._kernels = {at: self.open(reader.kernel(at), threads, device) for at in numbers}
        self.libraries = {at: kernel.library for at, kernel in self._kernels.items()}
        tuned = (reader.manifest.chunkings.get(each.target.device_class) for each in self.libraries.values())
        self.chunking = next(filter(None, tuned), Chunking())
        for call in self._calls.values():
            steps.check_fit(call, self._kernels[call.kernel].signature)
        self._function: Callable[[int], int] = lambda call: 0
        if self._kernels:
            # Threads spin for a moment after a job, so a pool for each library would have them fight over the cores.
            first, *others = self._kernels.values()
            self._function = self.function(self._entry_point(first))
            for kernel in others:
                self.function(kernel.symbol("ragtune_use_pool"))(first.symbol("ragtune_pool"))
        self._parameters: dict[str, int] = {}
        self._spare: dict[str, Array] = {}
        self._kept: list[Array] = []
        self._packed = [0] * len(steps.calls)
        self._load_parameters(reader.parameters())
        self._buffers = steps.buffer_count
        self._routes: dict[tuple[tuple[int, ...], tuple[str, ...]], _Route] = {}
        self._scratch = Scratch()

    def run(
        self,
        calls: Sequence[int],
        given: Mapping[str, Array],
        results: Mapping[str, Array],
        offsets: array[int],
        threads: int,
        timed: bool = False,
    ) -> dict[int, float]:
        """Make these calls, and keep `results` of all that they compute. If `timed`, return the seconds of each."""
        key = tuple(calls), tuple(results)
        route = self._routes.get(key) or self._routes.setdefault(key, self._route(*key))
        places, times = route.places[:], array("q", bytes(8 * len(calls) if timed else 0))
        with self.lending([*results.values(), times]) as address:
            for name, at in route.movable.items():
                places[at] = address(results[name] if name in results else given[name])
            *tables, flags = map(address, (offsets, route.steps, places, times, route.by_sequence))
            tokens, takes_chunks = self.chunking.chunk_tokens, self.chunking.threads_take == "chunks"
            # This is sequence.c's `Call`. It starts as a kernel's frame does.
            sizes = [threads, len(offsets) - 1, 0, 0, tokens * threads, self._buffers, len(calls)]
            self.enter(self._function, array("q", [*sizes, *tables, tokens if takes_chunks else 0, flags]))
        return {number: nanoseconds / 1e9 for number, nanoseconds in zip(calls, times, strict=False)}

    def hand_over(self) -> dict[str, Array]:
        """The parameters of the calls that are not the CPU's. They are not kept here."""
        spare, self._spare = self._spare, {}
        return spare

    def open(self, bundle: Bundle, threads: int | None, device: str) -> LoadedKernel:
        """One thread packs the weights. A run says how many to use."""
        return EXECUTOR.load(bundle, EXECUTOR.pick(bundle, EXECUTOR.target(device), threads), device, threads=1)

    def function(self, address: int) -> Callable[[int], int]:
        return FUNCTION(address)

    def enter(self, function: Callable[[int], int], frame: array[int]) -> None:
        """With as much scratch as it asks for."""
        self._scratch.call(function, frame)

    def keep(self, values: Array) -> int:
        """An address that holds for as long as the model lives."""
        self._kept.append(values)
        return address_of(values)

    def lending(self, written: Sequence[Buffer]) -> AbstractContextManager[Callable[[Buffer], int]]:
        """Gives addresses that hold inside, where the libraries may change what is `written`."""
        return contextlib.nullcontext(_address)

    def pack(self, calls: Sequence[tuple[LoadedKernel, Callable[[], Mapping[str, Array]]]]) -> Iterator[int]:
        """The address of each one's weights, packed one at a time into a block that can be backed with huge pages."""
        sizes = [packed_bytes(kernel.signature, kernel.symbol("ragtune_pack")) for kernel, _ in calls]
        start = self.keep(allocate((sum(sizes) + PACKED_ALIGNMENT,), np.dtype(np.uint8)))
        start += -start % PACKED_ALIGNMENT
        for (kernel, read), size in zip(calls, sizes, strict=True):
            weights, scratch = read(), Scratch()
            frame = idle_frame(kernel.signature, {name: address_of(each) for name, each in weights.items()})
            scratch.call(FUNCTION(kernel.symbol("ragtune_pack")), frame)
            ((_, packed),) = scratch.idle
            ctypes.memmove(start, packed + -packed % PACKED_ALIGNMENT, size)
            yield start
            start += size

    def _is_by_sequence(self, call: KernelCall) -> bool:
        return self._steps.is_by_sequence(call, self._kernels[call.kernel].signature)

    def _entry_point(self, kernel: LoadedKernel) -> int:
        """A library of release 0.1.0 has only the older one, which reads no more of a `Call` than it knows."""
        try:
            return kernel.symbol("ragtune_chunks")
        except BundleError:
            if any(map(self._is_by_sequence, self._calls.values())):
                raise
            return kernel.symbol("ragtune_sequence")

    def _load_parameters(self, parameters: Parameters) -> None:
        declared, packing = self._steps.parameters, {}

        def weights(call: KernelCall) -> dict[str, Array]:
            return {each: parameters.copy(call.inputs[each]) for each in self._kernels[call.kernel].library.packs}

        for number, call in self._calls.items():
            kernel = self._kernels[call.kernel]
            read = {call.inputs[argument] for argument in kernel.library.reads} & declared.keys()
            self._parameters |= {name: self.keep(parameters.to_keep(name)) for name in read - self._parameters.keys()}
            if kernel.library.packs:
                packing[number] = kernel, functools.partial(weights, call)
        offloaded = {name for call in self._steps.calls if call.accelerator for name in call.reads}
        self._spare = {name: parameters.copy(name) for name in offloaded & declared.keys()}
        for number, address in zip(packing, self.pack(list(packing.values())), strict=True):
            self._packed[number] = address

    def _route(self, calls: tuple[int, ...], wanted: tuple[str, ...]) -> _Route:
        values, computed = self._steps.values, {self._calls[number].output for number in calls}
        needed = computed.union(*(self._calls[number].reads for number in calls))
        places = [[0, 0, 0] for _ in range(self._buffers)]
        numbers, movable = {}, {}
        for name in needed:
            value = values[name]
            strides = [value.row_bytes * (value.rows == rows) for rows in "TB"]
            if value.slot is not None and name in computed and name not in wanted:
                numbers[name] = value.slot
                places[value.slot][1:] = map(max, places[value.slot][1:], strides)
                continue
            numbers[name] = len(places)
            if value.rows:
                movable[name] = 3 * len(places)
            places.append([self._parameters.get(name, 0), *strides])
        steps = array("q")
        for number in calls:
            call = self._steps.calls[number]
            kernel = self._kernels[call.kernel]
            names = [call.output, *(call.inputs[argument.name] for argument in kernel.signature.inputs)]
            steps.extend([kernel.symbol("ragtune_run"), self._packed[number], len(names)])
            steps.extend([numbers[name] for name in names] + [0] * (MOST_ARGUMENTS - len(names)))
        by_sequence = array("q", [self._is_by_sequence(self._calls[number]) for number in calls])
        return _Route(steps, array("q", [field for place in places for field in place]), movable, by_sequence)


def _address(buffer: Buffer) -> int:
    """An empty table is a null pointer."""
    return address_of(buffer) if isinstance(buffer, np.ndarray) else buffer.buffer_info()[0] if buffer else 0
