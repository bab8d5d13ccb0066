"""A model's CPU kernels and packed weights, and the one native call that runs them. sequence.c has the other side."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime.archive import Fault
from ragtune.runtime.arrays import Array
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.executors.cpu import EXECUTOR
from ragtune.runtime.executors.cpu.convention import CpuRunner, Scratch
from ragtune.runtime.executors.cpu.executable import CpuExecutable
from ragtune.runtime.manifest import Argument
from ragtune.runtime.memory import address_of, allocate
from ragtune.runtime.model_bundle import ModelReader
from ragtune.runtime.parameters import Parameters
from ragtune.runtime.steps import KernelCall, ModelTensor

_MOST_ARGUMENTS = 17
_LAYOUTS = {"T": "packed", "B": "per_segment", None: "shared"}
_LAYOUTS_BY_SEQUENCE = {"B": "packed", None: "shared"}
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class _Route:
    """The tables for making some of the calls."""

    steps: array[int]
    places: array[int]
    movable: dict[str, int]
    """Where in `places` to put the address of each tensor that a call brings."""
    by_sequence: array[int]
    """For each step, whether its kernel takes a chunk's sequences as the tokens of one segment."""


class KernelSequence:
    def __init__(self, reader: ModelReader, threads: int | None, device: str = "cpu") -> None:
        self._steps = steps = reader.steps
        self._calls = {number: call for number, call in enumerate(steps.calls) if not call.accelerator}
        self._kernels: dict[int, CpuExecutable] = {}
        here = EXECUTOR.target(device)
        for at in sorted({call.kernel for call in self._calls.values()}):
            bundle = reader.kernel(at)
            # One thread packs the weights. A run says how many to use.
            self._kernels[at] = EXECUTOR.load(bundle, EXECUTOR.pick(bundle, here, threads), device, threads=1)
        self.libraries = {at: kernel.library for at, kernel in self._kernels.items()}
        tuned = (reader.manifest.chunkings.get(each.target.device_class) for each in self.libraries.values())
        self.chunking = next(filter(None, tuned), Chunking())
        for call in self._calls.values():
            self._check(call)
        self._function: Callable[[int], int] = lambda call: 0
        if self._kernels:
            # Threads spin for a moment after a job, so a pool for each library would have them fight over the cores.
            first, *others = (kernel.runner for kernel in self._kernels.values())
            self._function = _FUNCTION(self._entry_point(first))
            for runner in others:
                _FUNCTION(runner.symbol("ragtune_use_pool"))(first.symbol("ragtune_pool"))
        self._parameters: dict[str, Array] = {}
        self._spare: dict[str, Array] = {}
        self._packed = [0] * len(steps.calls)
        self._load_parameters(reader.parameters())
        self._buffers = 1 + max((value.slot for value in steps.values.values() if value.slot is not None), default=-1)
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
        for name, at in route.movable.items():
            places[at] = address_of(results[name] if name in results else given[name])
        call = _make_call(
            threads=threads,
            chunking=self.chunking,
            buffers=self._buffers,
            step_count=len(calls),
            offsets=offsets,
            steps=route.steps,
            places=places,
            times=times,
            by_sequence=route.by_sequence,
        )
        self._scratch.call(self._function, call)
        return {number: nanoseconds / 1e9 for number, nanoseconds in zip(calls, times, strict=False)}

    def hand_over(self) -> dict[str, Array]:
        """The parameters of the calls that are not the CPU's. They are not kept here."""
        spare, self._spare = self._spare, {}
        return spare

    def _check(self, call: KernelCall) -> None:
        """Native code trusts that each tensor is as large as its kernel takes it to be."""
        signature, values = self._kernels[call.kernel].signature, self._steps.values
        pairs = [(argument, values[call.inputs[argument.name]]) for argument in signature.inputs]
        pairs.append((signature.outputs[0], values[call.output]))
        layouts = _LAYOUTS_BY_SEQUENCE if self._is_by_sequence(call) else _LAYOUTS
        if len(pairs) > _MOST_ARGUMENTS or not all(_fits(argument, value, layouts) for argument, value in pairs):
            raise Fault(f"is damaged: the graph's {call.output} does not fit its kernel")

    def _is_by_sequence(self, call: KernelCall) -> bool:
        return self._steps.is_by_sequence(call, self._kernels[call.kernel].signature)

    def _entry_point(self, runner: CpuRunner) -> int:
        """A library of release 0.1.0 has only the older one, which reads no more of a `Call` than it knows."""
        try:
            return runner.symbol("ragtune_chunks")
        except BundleError:
            if any(map(self._is_by_sequence, self._calls.values())):
                raise
            return runner.symbol("ragtune_sequence")

    def _load_parameters(self, parameters: Parameters) -> None:
        """Weights are packed a call's at a time, into one block, which the system can back with huge pages."""
        declared, packs = self._steps.parameters, {}
        for number, call in self._calls.items():
            library = self._kernels[call.kernel].library
            for name in {
                call.inputs[argument] for argument in library.reads
            } & declared.keys() - self._parameters.keys():
                self._parameters[name] = parameters.to_keep(name)
            if library.packs:
                packs[number] = {call.inputs[argument] for argument in library.packs}
        offloaded = {name for call in self._steps.calls if call.accelerator for name in call.reads}
        self._spare = {name: parameters.copy(name) for name in offloaded & declared.keys()}
        sizes = {number: self._packed_bytes(self._calls[number]) for number in packs}
        self._block = allocate((sum(sizes.values()) + 64,), np.dtype(np.uint8))
        start = address_of(self._block) + -address_of(self._block) % 64
        for number, names in packs.items():
            call, weights = self._calls[number], {name: parameters.copy(name) for name in names}
            packed = self._kernels[call.kernel].runner.pack(self._frame(call, weights))
            ctypes.memmove(start, address_of(packed) + -address_of(packed) % 64, sizes[number])
            self._packed[number], start = start, start + sizes[number]

    def _packed_bytes(self, call: KernelCall) -> int:
        """A kernel asks for that much more scratch when it has to pack its weights itself."""
        pack = _FUNCTION(self._kernels[call.kernel].runner.symbol("ragtune_pack"))
        unpacked, packed = self._frame(call, {}), self._frame(call, {}, packed=1)
        return int(pack(unpacked.buffer_info()[0]) - pack(packed.buffer_info()[0]))

    def _frame(self, call: KernelCall, weights: Mapping[str, Array], packed: int = 0) -> array[int]:
        arrays = {argument: weights[name] for argument, name in call.inputs.items() if name in weights}
        return self._kernels[call.kernel].idle_frame(arrays, packed)

    def _address(self, name: str) -> int:
        return address_of(self._parameters[name]) if name in self._parameters else 0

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
            places.append([self._address(name), *strides])
        steps = array("q")
        for number in calls:
            call = self._steps.calls[number]
            kernel = self._kernels[call.kernel]
            names = [call.output, *(call.inputs[argument.name] for argument in kernel.signature.inputs)]
            steps.extend([kernel.runner.symbol("ragtune_run"), self._packed[number], len(names)])
            steps.extend([numbers[name] for name in names] + [0] * (_MOST_ARGUMENTS - len(names)))
        by_sequence = array("q", [self._is_by_sequence(self._calls[number]) for number in calls])
        return _Route(steps, array("q", [field for place in places for field in place]), movable, by_sequence)


def _make_call(
    *,
    threads: int,
    chunking: Chunking,
    buffers: int,
    step_count: int,
    offsets: array[int],
    steps: array[int],
    places: array[int],
    times: array[int],
    by_sequence: array[int],
) -> array[int]:
    """sequence.c's `Call`. It starts as a kernel's frame does, so `Scratch.call` fills in the scratch."""
    tables = [table.buffer_info()[0] if table else 0 for table in (offsets, steps, places, times)]
    flags = by_sequence.buffer_info()[0]
    shared, own = chunking.chunk_tokens * threads, chunking.chunk_tokens if chunking.threads_take == "chunks" else 0
    return array("q", [threads, len(offsets) - 1, 0, 0, shared, buffers, step_count, *tables, own, flags])


def _fits(argument: Argument, value: ModelTensor, layouts: Mapping[str | None, str]) -> bool:
    sizes = [dim for dim in argument.dims if isinstance(dim, int)]
    stated = argument.layout, argument.dtype, math.prod(sizes)
    return stated == (layouts.get(value.rows), value.dtype, math.prod(value.sizes))
