"""A model that has part of its work on an accelerator. The CPU's calls between two of those are one native call."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.memory import allocate
from ragtune.runtime.model_bundle import ModelReader
from ragtune.runtime.sequence import KernelSequence


class OffloadedSequence:
    def __init__(self, reader: ModelReader, threads: int | None, device: str) -> None:
        self._steps, self._cpu = reader.steps, KernelSequence(reader, threads)
        parameters, opened = self._cpu.hand_over(), dict[int, Kernel]()
        self._bound: dict[int, Kernel] = {}
        for number, call in enumerate(self._steps.calls):
            if not call.accelerator:
                continue
            if call.kernel not in opened:
                opened[call.kernel] = Kernel(reader.kernel(call.kernel), device=device)
            kernel = opened[call.kernel].with_scales([parameters[call.scales]]) if call.scales else opened[call.kernel]
            try:
                self._bound[number] = kernel.bind(**{a: parameters[n] for a, n in call.inputs.items() if a != "x"})
            except InputError as error:
                raise BundleError(f"{call.origin or call.output} cannot be put on the accelerator: {error}") from None
        self.libraries = self._cpu.libraries | {at: kernel.library for at, kernel in opened.items()}
        self.devices = list(dict.fromkeys(kernel.executable.device for kernel in opened.values()))

    def run(
        self,
        calls: Sequence[int],
        given: Mapping[str, Array],
        results: Mapping[str, Array],
        offsets: array[int],
        threads: int,
        timed: bool = False,
    ) -> dict[int, float]:
        """An accelerator's seconds are its cycles at its clock, without the host's rounding and copying."""
        steps, tensors, seconds = self._steps, dict(given), {}
        last_use = {name: number for number in calls for name in steps.calls[number].reads}
        for offloaded, numbers in itertools.groupby(calls, lambda number: number + 1 if number in self._bound else 0):
            part = tuple(numbers)
            outputs = {
                name: results[name] if name in results else allocate(steps.values[name].shape(offsets), np.dtype("f4"))
                for name in (steps.calls[number].output for number in part)
                if name in results or last_use[name] > part[-1]
            }
            if offloaded:
                call, kernel = steps.calls[part[0]], self._bound[part[0]]
                kernel(x=tensors[call.inputs["x"]], offsets=np.frombuffer(offsets, np.int64), out=outputs[call.output])
                seconds[part[0]] = kernel.executable.seconds or 0.0
            else:
                seconds |= self._cpu.run(part, tensors, outputs, offsets, threads, timed)
            tensors = {name: each for name, each in (tensors | outputs).items() if last_use.get(name, -1) > part[-1]}
        return seconds
