"""A whole model on a GPU. Its weights and the tensors between its kernels stay there.

A batch is rounded up to one of a few sizes, with rows and segments that no offset reaches. Its launches are then those
of any other batch of that size, so they are recorded once, as a CUDA graph, and replayed.
"""

from __future__ import annotations

import math
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arguments import ArgumentLayout, Batch, Shape
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.device import ITEM_BYTES, GpuTensor, Queue
from ragtune.runtime.executors.gpu.executor import GpuExecutable, GpuExecutor
from ragtune.runtime.executors.gpu.plan import PRELUDE
from ragtune.runtime.executors.gpu.runner import CountedBatch, GpuCall, Memory
from ragtune.runtime.model_bundle import ModelReader
from ragtune.runtime.parameters import Parameters

_SIZES_AN_OCTAVE = 16
_FEWEST_ROWS, _FEWEST_SEGMENTS = 64, 1
_MOST_KEPT = 128
_MEMORY_SHARE = 8
"""A larger batch than fits in one part in this many of the device's memory goes through in parts."""
_OFFSETS, _SEQUENCES = ("offsets", "tokens"), ("offsets", "sequences")


def rounded_up(count: int, step: int) -> int:
    """By at most a sixteenth, or to a multiple of the step."""
    step = max(step, (1 << count.bit_length()) // (2 * _SIZES_AN_OCTAVE))
    return -(-count // step) * step


@dataclass
class _Pass:
    """Some of the model's calls, ready for batches of one size."""

    calls: Sequence[GpuCall]
    tensors: Mapping[Any, GpuTensor]
    """The values by name, and the offsets."""
    replay: Callable[[], None] | None = None

    def enqueue(self) -> None:
        for call in self.calls:
            call.enqueue()

    def timer(self) -> Callable[[], float]:
        return replace(self.calls[0], launches=[each for call in self.calls for each in call.launches]).timer()


class GpuSequence:
    def __init__(self, reader: ModelReader, threads: int | None, device: str) -> None:
        if threads not in (None, 1):
            raise InputError(f"threads is for the CPU: leave it out for {device}")
        executor, self._steps = get_executor(device), reader.steps
        assert isinstance(executor, GpuExecutor)
        here, self._device = executor.target(device), executor.open_device(device)
        self._kernels: dict[int, GpuExecutable] = {}
        for at in sorted({call.kernel for call in self._steps.calls}):
            bundle = reader.kernel(at)
            self._kernels[at] = executor.load(bundle, executor.pick(bundle, here), device, None)
        self.libraries = {at: kernel.library for at, kernel in self._kernels.items()}
        for call in self._steps.calls:
            self._steps.check_fit(call, self._kernels[call.kernel].signature)
        self._stream, self._lock = self._device.new_stream(), threading.Lock()
        self._weights: dict[str, GpuTensor] = {}
        self._packed: list[Memory] = []
        with self._device.queue(self._stream) as queue:
            self._load_parameters(queue, reader.parameters())
        self._blocks: dict[Any, GpuTensor] = {}
        self._passes: dict[Any, _Pass] = {}
        by_slot: dict[Any, int] = {}
        for name, value in self._steps.values.items():
            key = name if value.slot is None else value.slot
            by_slot[key] = max(by_slot.get(key, 0), value.row_bytes if value.rows == "T" else 0)
        self._most_rows = self._device.facts.memory_bytes // _MEMORY_SHARE // max(sum(by_slot.values()), 1)

    def run(
        self,
        calls: Sequence[int],
        given: Mapping[str, Array],
        results: Mapping[str, Array],
        offsets: array[int],
        threads: int,
        timed: bool = False,
    ) -> dict[int, float]:
        """As `KernelSequence.run`. The seconds are the kernels' own, by the device's events."""
        seconds = dict.fromkeys(calls if timed else (), 0.0)
        with self._lock, self._device.queue(self._stream) as queue:
            for bounds, rows in self._parts(offsets):
                ready, is_known = self._pass(queue, calls, given, results, bounds)
                self._send(queue, ready, self._cut(given, rows), bounds)
                if timed:
                    seconds = {at: seconds[at] + call.timer()() for at, call in zip(calls, ready.calls, strict=True)}
                elif is_known:  # A size that comes only once is not worth recording.
                    ready.replay = ready.replay or queue.recorded(ready.enqueue)
                    ready.replay()
                else:
                    ready.enqueue()
                for name, values in self._cut(results, rows).items():
                    queue.download(replace(ready.tensors[name], shape=values.shape), values)
        return seconds

    def timer(self, wanted: Sequence[str], given: Mapping[str, Array], offsets: array[int]) -> Callable[[], float]:
        """A function that computes these values for this batch, and gives the kernels' seconds without the copying."""
        calls, parts = self._steps.calls_for(wanted), []
        with self._lock, self._device.queue(self._stream) as queue:
            for bounds, rows in self._parts(offsets):
                ready, inputs = self._pass(queue, calls, given, wanted, bounds)[0], self._cut(given, rows)
                self._send(queue, ready, inputs, bounds)
                parts.append((ready, inputs, bounds, ready.timer()))

        def seconds() -> float:
            total = 0.0
            with self._lock, self._device.queue(self._stream) as queue:
                for ready, inputs, bounds, timer in parts:
                    self._send(queue, ready, inputs, bounds)
                    total += timer()
            return total

        return seconds

    def _load_parameters(self, queue: Queue, parameters: Parameters) -> None:
        """A weight that is read only in its packed form does not stay on the device."""
        declared = self._steps.parameters
        for call in self._steps.calls:
            runner = self._kernels[call.kernel].runner
            for name in {call.inputs[each] for each in runner.reads if each in call.inputs} & declared.keys():
                if name not in self._weights:
                    self._weights[name] = queue.upload(parameters.copy(name))
            weights = {each: queue.upload(parameters.copy(call.inputs[each])) for each in runner.packs}
            self._packed.append(runner.pack(queue, weights))

    def _parts(self, offsets: array[int]) -> Iterator[tuple[Array, dict[str | None, slice]]]:
        """Runs of whole sequences: the offsets of each, and its rows of each kind of value."""
        bounds, first = np.frombuffer(offsets, np.int64), 0
        while first < len(bounds) - 1:
            last = max(int(np.searchsorted(bounds, bounds[first] + self._most_rows, "right")) - 1, first + 1)
            yield (
                bounds[first : last + 1] - bounds[first],
                {"T": slice(*bounds[[first, last]]), "B": slice(first, last)},
            )
            first = last

    def _cut(self, tensors: Mapping[str, Array], rows: Mapping[str | None, slice]) -> dict[str, Array]:
        return {name: values[rows[self._steps.values[name].rows]] for name, values in tensors.items()}

    def _send(self, queue: Queue, ready: _Pass, inputs: Mapping[str, Array], bounds: Array) -> None:
        extra = ready.tensors[_OFFSETS].shape[0] - len(bounds)
        offsets = {
            _OFFSETS: np.concatenate([bounds, bounds[-1:].repeat(extra)]),
            _SEQUENCES: np.array([0, len(bounds) - 1]),
        }
        for key, values in (*offsets.items(), *inputs.items()):
            if key in ready.tensors:
                queue.write(ready.tensors[key], values)

    def _pass(self, queue: Queue, calls: Sequence[int], given: Any, wanted: Any, bounds: Array) -> tuple[_Pass, bool]:
        """And whether it has been used before. Scratch that grows with a length's square fits only its own batch."""
        rows, segments = int(bounds[-1]), len(bounds) - 1
        if any(self._kernels[self._steps.calls[at].kernel].runner.needs_lengths for at in calls):
            return self._prepared(queue, calls, {*given, *wanted}, rows, segments, bounds), False
        sizes = rounded_up(rows, _FEWEST_ROWS), rounded_up(segments, _FEWEST_SEGMENTS)
        key = tuple(calls), tuple(given), tuple(wanted), sizes
        known = self._passes.pop(key, None)
        ready = known or self._prepared(queue, calls, {*given, *wanted}, *sizes, None)
        self._passes[key] = ready
        if len(self._passes) > _MOST_KEPT:
            del self._passes[next(iter(self._passes))]
        return ready, known is not None

    def _prepared(
        self, queue: Queue, calls: Sequence[int], kept: set[str], rows: int, segments: int, bounds: Array | None
    ) -> _Pass:
        """The values that are `kept` share their memory with no other. Layers with one kernel share its prelude."""
        steps, counts, prepared, mapped = self._steps, {"T": rows, "B": segments}, [], set()
        tensors: dict[Any, GpuTensor] = {_OFFSETS: self._lent(queue, _OFFSETS, (segments + 1,), "int64")}
        names = {name for at in calls for name in (*steps.calls[at].reads, steps.calls[at].output)}
        batched = [(name, value) for name in names if (value := steps.values[name]).rows]
        for name, value in sorted(batched, key=lambda pair: -pair[1].row_bytes * counts[str(pair[1].rows)]):
            shape = (counts[str(value.rows)], *value.sizes)
            tensors[name] = self._lent(queue, name if name in kept else value.slot, shape, value.dtype)
        for at in calls:
            call = steps.calls[at]
            kernel = self._kernels[call.kernel]
            signature, by_sequence = kernel.signature, steps.is_by_sequence(call, kernel.signature)
            if by_sequence:
                tensors[_SEQUENCES] = self._lent(queue, _SEQUENCES, (2,), "int64")
                batch = Batch(signature, dict.fromkeys(signature.offsets, (0, segments)), {})
            elif bounds is None:
                batch = CountedBatch(signature, segments, rows)
            else:
                batch = Batch(signature, dict.fromkeys(signature.offsets, bounds), {})
            there, owner = tensors | self._weights, (call.kernel, by_sequence)
            inputs = {argument: there[name] for argument, name in call.inputs.items() if name in there}
            offsets = dict.fromkeys(signature.offsets, tensors[_SEQUENCES if by_sequence else _OFFSETS])
            out = replace(tensors[call.output], shape=ArgumentLayout(signature.outputs[0], signature).shape(batch))

            def allocate(role: tuple[str, str], shape: Shape, dtype: str, owner: Any = owner) -> GpuTensor:
                return self._lent(queue, (owner, role), shape, dtype)

            ready = kernel.runner.prepare(
                queue, batch, inputs, offsets, out, packed=self._packed[at], allocate=allocate
            )
            launches = [each for each in ready.launches if each[1].kernel != PRELUDE or owner not in mapped]
            mapped.add(owner)
            prepared.append(replace(ready, launches=launches))
        return _Pass(prepared, tensors)

    def _lent(self, queue: Queue, key: Any, shape: Shape, dtype: str) -> GpuTensor:
        """Every pass uses the same blocks. When one grows, those that hold the smaller one are dropped."""
        size = math.prod(shape) * ITEM_BYTES[dtype]
        if key not in self._blocks:
            self._blocks[key] = queue.allocate((max(size, 1),), "uint8")
        elif self._blocks[key].nbytes < size:
            self._passes.clear()
            self._blocks[key] = queue.allocate((size + size // 4,), "uint8")
        return replace(self._blocks[key], shape=shape, dtype=dtype)
