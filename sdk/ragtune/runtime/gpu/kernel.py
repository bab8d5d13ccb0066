"""The kernel that `load` returns for a GPU."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ragtune.errors import BundleError
from ragtune.runtime import autograd
from ragtune.runtime.arguments import Parameter
from ragtune.runtime.arrays import Array, is_dense, like_first
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.gpu.device import Queue, Tensor, open_device, parse_device
from ragtune.runtime.gpu.plan import Image
from ragtune.runtime.gpu.runner import GpuRunner, UnreadBatch, check_tensor
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target


def gpu_target(device: str) -> Target:
    backend, facts = parse_device(device)[0], open_device(device).facts
    limits = {"block_threads": facts.block_threads, "shared_bytes": facts.shared_bytes}
    return Target.model_validate({"backend": backend, "arch": backend, "isa": facts.isa, "model": facts.name, **limits})


def _generation(target: Target) -> int:
    return int(target.isa[3:]) if target.isa.startswith("sm_") and target.isa[3:].isdecimal() else 0


def runs_on(library: Library, bundle: Bundle, here: Target) -> bool:
    if library.target.backend != here.backend or _generation(library.target) > _generation(here):
        return False
    launches = Image.from_bytes(bundle.binaries[library.digest]).plan.launches
    return all(each.threads <= here.block_threads and each.shared_bytes <= here.shared_bytes for each in launches)


def pick_gpu_library(bundle: Bundle, here: Target) -> Library:
    """This device class's library; failing that, one for the nearest kind of device that is within its limits."""
    libraries = bundle.manifest.libraries
    usable = [library for library in libraries if runs_on(library, bundle, here)]
    if not usable:
        built_for = ", ".join(sorted({f"{each.target.backend} ({each.target.device_class})" for each in libraries}))
        raise BundleError(f"nothing in this bundle runs on {here.model} with {here.backend}: it is for {built_for}")

    def rank(library: Library) -> tuple[int, ...]:
        target = library.target
        return (
            target.device_class != here.device_class,
            target.is_baseline,
            target.isa != here.isa,
            -_generation(target),
        )

    chosen = min(usable, key=rank)
    chosen.check_calling_convention()
    if chosen.target.is_baseline and len(usable) < sum(each.target.backend == here.backend for each in libraries):
        message = f"the tuned library is beyond {here.model}, so the bundle's slower baseline library is used"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return chosen


class GpuKernel(Kernel):
    """A tuned operator on a GPU. Arrays that are there are used in place, and the call does not wait for the result.

    Arrays in the CPU's memory are copied there. If all the inputs are such, or `out` is, the result is copied back.
    """

    def __init__(self, bundle: Bundle, device: str) -> None:
        self._read_signature(bundle.manifest)
        self.device, self.threads = open_device(device), 1
        self.library = pick_gpu_library(bundle, gpu_target(device))
        self.runner = GpuRunner(self._signature, Image.from_bytes(bundle.binaries[self.library.digest]), self.device)
        self._resident: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        kind, target = self.manifest.operator.kind, self.library.target
        return f"<ragtune.Kernel {kind}({', '.join(self._names())}) for {target.device_class}>"

    @property
    def stream(self) -> Any:
        """A stream on this kernel's device. For OpenCL, arrays must be made in its context."""
        return self.device.stream

    def bind(self, /, **constants: Any) -> Kernel:
        """A kernel that has a copy of these arguments on the device."""
        kernel = self._binding(constants)
        kernel._resident = dict(self._resident)
        with self.device.queue(None, self._first_on_device(constants.values())) as queue:
            for parameter, argument in zip(self._inputs, self._signature.inputs, strict=True):
                if (name := parameter.name) in constants:
                    given = self._view(queue, parameter, constants[name])
                    parameter.check_constant(given.shape)
                    kernel._resident[name] = queue.copy(_on_device(queue, given))
                    check_tensor(argument, name, kernel._resident[name])
                    indices = np.array(given) if parameter.index_into and not isinstance(given, Tensor) else None
                    kernel._bound[name] = (given.shape, indices, 0)
        return kernel

    def __call__(self, /, *positional: object, out: Any = None, stream: Any = None, **arguments: Any) -> Any:
        """The result, as the kind of array that the inputs are. With `out`, it is written there."""
        if "stream" in self._unbound and stream is not None:  # an expression's own input
            arguments, stream = arguments | {"stream": stream}, None
        self._check_call(positional, arguments)
        return autograd.call(lambda: self._launch(arguments, out, stream), (*arguments.values(), *self._tracked), out)

    def _launch(self, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
        values = [arguments[p.name] for p in self._inputs if p.name in arguments]
        example, holds = self._first_on_device(values), self.device.holds
        with self.device.queue(stream, self._first_on_device([*values, out, *arguments.values()])) as queue:
            given = {p.name: self._view(queue, p, arguments[p.name]) for p in self._inputs if p.name in arguments}
            offsets = {n: queue.view(n, v) if holds(v) else v for n, v in arguments.items() if n not in given}
            batch = self.runner.batch(offsets, {name: each.shape for name, each in (given | self._resident).items()})
            for parameter in self._inputs:
                indices = given[parameter.name] if parameter.name in given else self._bound[parameter.name][1]
                unknown = (
                    isinstance(batch, UnreadBatch)
                    and isinstance(parameter.index_into, str)
                    and parameter.index_into in batch.offsets
                )
                if parameter.index_into and isinstance(indices, np.ndarray) and not unknown:
                    parameter.check_indices(indices, batch)
            destination = None if out is None or holds(out) else self._destination(out, batch)
            inputs = {name: _on_device(queue, each) for name, each in given.items()} | self._resident
            call = self.runner.prepare(queue, batch, inputs, offsets, queue.view("out", out) if holds(out) else None)
            call.enqueue()
            if self._record is not None and not isinstance(batch, UnreadBatch):
                self._record.add(batch.offsets, batch.segments)
            if holds(out):
                return out
            if destination is None and example is not None:
                return queue.give(call.result, example)
            result = np.empty(call.result.shape, self._result.dtype)
            queue.download(call.result, result)
        if destination is not None:
            destination[...] = result.reshape(destination.shape)
            return out
        return like_first(values, result)

    def _first_on_device(self, values: Iterable[Any]) -> Any:
        return next(filter(self.device.holds, values), None)

    def _view(self, queue: Queue, parameter: Parameter, value: Any) -> Tensor | Array:
        if self.device.holds(value):
            return queue.view(parameter.name, value)
        values = parameter.view(value)
        return values if is_dense(values) else np.array(values, order="C")


def _on_device(queue: Queue, given: Tensor | Array) -> Tensor:
    return given if isinstance(given, Tensor) else queue.upload(given)
