"""Running a bundle on a GPU.

Arrays that are there are used in place, and a call does not wait for its results. Arrays in the CPU's memory are
copied there. If all the inputs are such, or `out` is, the results are copied back.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arguments import Batch, Parameter, Shape
from ragtune.runtime.arrays import Array, dense, dtype_named
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors.base import Executable, Executor
from ragtune.runtime.executors.gpu.device import CUDA, OPENCL, GpuApi, GpuDevice, GpuTensor, Queue, generation_of
from ragtune.runtime.executors.gpu.plan import GpuImage
from ragtune.runtime.executors.gpu.runner import GpuRunner, Memory, check_tensor
from ragtune.runtime.manifest import Library, Signature
from ragtune.runtime.target import Target


class GpuExecutor(Executor):
    title, suffix = "a GPU", "json"
    sequence = "ragtune.runtime.executors.gpu.sequence:GpuSequence"

    def __init__(self, api: GpuApi, source_name: str, format_version: int, **baseline: Any) -> None:
        self.name, self.device_hint = api.name, f"{api.name}:0"
        self.open_device, self.format_version = api.open, format_version
        self._source_name, self._baseline = source_name, Target(backend=api.name, arch=api.name, **baseline)

    def target(self, device: str) -> Target:
        facts = self.open_device(device).facts
        limits: dict[str, Any] = {"block_threads": facts.block_threads, "shared_bytes": facts.shared_bytes}
        return Target(backend=self.name, arch=self.name, isa=facts.isa, model=facts.name, **limits)

    def baseline(self, target: Target) -> Target:
        return self._baseline

    def load(self, bundle: Bundle, library: Library, device: str, threads: int | None) -> GpuExecutable:
        image = GpuImage.from_bytes(bundle.binaries[library.digest])
        return GpuExecutable(bundle.manifest.signature, library, image, self.open_device(device))

    def source_files(self, bundle: Bundle, library: Library) -> dict[str, bytes]:
        image = GpuImage.from_bytes(bundle.binaries[library.digest])
        launch = json.dumps(bundle.describe(library) | image.plan.to_json(), indent=1)
        files = {f"{name}.ptx": each.ptx.encode() for name, each in image.compiled.items()}
        source = "kernel.cu" if image.cubin else self._source_name
        return {source: image.source.encode(), **files, "launch.json": launch.encode()}

    def runs(self, bundle: Bundle, library: Library, here: Target) -> bool:
        if not super().runs(bundle, library, here) or _generation(library.target) > _generation(here):
            return False
        image = GpuImage.from_bytes(bundle.binaries[library.digest])
        # PTX with an architecture's own instructions, such as Hopper's wgmma, runs on no later one.
        is_tied = any(f".target {library.target.isa}a" in each.ptx for each in image.compiled.values())
        if is_tied and library.target.isa != here.isa:
            return False
        launches = image.plan.launches
        return all(each.threads <= here.block_threads and each.shared_bytes <= here.shared_bytes for each in launches)

    def _rank(self, library: Library, here: Target, threads: int | None) -> tuple[int, ...]:
        """This device class's library; failing that, one for the nearest kind of device."""
        return *super()._rank(library, here, threads), library.target.isa != here.isa, -_generation(library.target)

    def _refusal(self, libraries: Sequence[Library], here: Target) -> str:
        built_for = ", ".join(sorted({f"{each.target.backend} ({each.target.device_class})" for each in libraries}))
        return f"{here.model} with {here.backend}: it is for {built_for}"


def _generation(target: Target) -> int:
    return generation_of(target.isa)


def _downloaded(queue: Queue, tensor: GpuTensor) -> Array:
    values = np.empty(tensor.shape, dtype_named(tensor.dtype))
    queue.download(tensor, values)
    return values


class GpuExecutable(Executable):
    takes_stream = True
    device: GpuDevice

    def __init__(self, signature: Signature, library: Library, image: GpuImage, device: GpuDevice) -> None:
        super().__init__(signature, library)
        self.device, self.stream, self.runner = device, device.stream, GpuRunner(signature, image, device)
        self.resident: dict[str, GpuTensor] = {}
        """The bound inputs, on the device."""
        self.viewed: dict[str, tuple[Any, Shape]] = {}
        """Those that are still the caller's own arrays, with their shapes as they were bound."""
        self.packed: Memory | None = None

    @contextlib.contextmanager
    def session(self, arguments: Mapping[str, Any], outs: Sequence[Any], stream: Any) -> Iterator[GpuSession]:
        inputs = [arguments[each.name] for each in self.signature.inputs if each.name in arguments]
        example = next(filter(self.device.holds, inputs), None)
        first = next(filter(self.device.holds, (*outs, *arguments.values())), None) if example is None else example
        with self.device.queue(stream, first) as queue:
            yield GpuSession(self, queue, example)

    def bound_arrays(self, skipped: Collection[str]) -> dict[str, Array]:
        with self.device.queue(self.stream) as queue:
            tensors = self.resident | {name: queue.view(name, value) for name, (value, _) in self.viewed.items()}
            return {name: _downloaded(queue, each) for name, each in tensors.items() if name not in skipped}

    def packed_weights(self) -> Any:
        with self.device.queue(self.stream) as queue:
            return {key: _downloaded(queue, each) for key, each in sorted((self.packed or {}).items())} or None

    def restore_packed(self, packed: Any) -> None:
        with self.device.queue(self.stream) as queue:
            self.packed = {key: queue.upload(values) for key, values in packed.items()}
            queue.wait()

    def timer(self, arrays: Mapping[str, Any]) -> Callable[[], float]:
        """Only the kernels are timed. Inputs that are not on the device are put there first, and weights are packed."""
        with self.device.queue(self.stream) as queue:
            inputs = {each.name: arrays[each.name] for each in self.signature.inputs}
            holds = self.device.holds
            tensors = {name: queue.view(name, x) if holds(x) else queue.upload(x) for name, x in inputs.items()}
            batch = self.runner.batch(arrays, {name: tensor.shape for name, tensor in tensors.items()})
            return self.runner.prepare(queue, batch, tensors, {}, packed=self.runner.pack(queue, tensors)).timer()


class GpuSession:
    def __init__(self, executable: GpuExecutable, queue: Queue, example: Any) -> None:
        """`example` is the first input that is on the device, if any is."""
        self._executable, self._queue, self._example = executable, queue, example
        self._holds = executable.device.holds
        self._offsets: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}

    def view(self, parameter: Parameter, value: Any) -> GpuTensor | Array:
        self._arrays[parameter.name] = value
        return self._queue.view(parameter.label, value) if self._holds(value) else parameter.view(value)

    def batch(self, arguments: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Batch:
        signature = self._executable.signature
        for name in signature.offsets:
            if name in arguments:
                value = arguments[name]
                self._offsets[name] = self._queue.view(name, value) if self._holds(value) else value
        sizes = {name: arguments[name] for name in signature.named_sizes}
        return self._executable.runner.read_batch(self._offsets | sizes, shapes)

    def bind(
        self, constants: Mapping[str, GpuTensor | Array], unbound: Collection[str], in_place: bool = False
    ) -> GpuExecutable:
        bound = copy.copy(self._executable)
        bound.resident, bound.viewed, bound.constants = dict(bound.resident), dict(bound.viewed), dict(bound.constants)
        for argument in (each for each in bound.signature.inputs if each.name in constants):
            name, given = argument.name, constants[argument.name]
            if in_place and not isinstance(given, GpuTensor):
                raise InputError(
                    f"bind_view needs {name} in the device's memory, since a GPU cannot read the CPU's in place: "
                    "bind copies it there"
                )
            tensor = self._on_device(given)
            check_tensor(argument, name, tensor)
            if in_place:
                bound.viewed[name] = self._arrays[name], tensor.shape
                continue
            bound.resident[name] = self._queue.copy(tensor)
            if argument.index_into and not isinstance(given, GpuTensor):
                bound.constants[name] = np.array(given)
        runner, there = bound.runner, bound.resident | self._views(bound)
        if runner.packs and bound.packed is None and runner.packs <= there.keys():
            bound.packed = runner.pack(self._queue, there)
            # What nothing reads any more leaves the device's memory.
            bound.resident = {name: each for name, each in bound.resident.items() if name in runner.reads}
        return bound

    def _views(self, executable: GpuExecutable) -> dict[str, GpuTensor]:
        """They are viewed again for each call, which then waits for whatever is still writing them."""
        tensors = {}
        for name, (value, shape) in executable.viewed.items():
            tensors[name] = self._queue.view(name, value)
            if tensors[name].shape != shape:
                raise InputError(f"{name} was bound with shape {list(shape)}, and now has {list(tensors[name].shape)}")
        return tensors

    def run(
        self, batch: Batch, inputs: Mapping[str, GpuTensor | Array], outs: Sequence[GpuTensor | Array | None]
    ) -> Sequence[Any]:
        tensors = {name: self._on_device(each) for name, each in inputs.items()} | self._executable.resident
        tensors |= self._views(self._executable)
        outputs = self._executable.signature.outputs
        outs = outs or [None] * len(outputs)
        in_place = [self._destination(out, output.updated) for out, output in zip(outs, outputs, strict=True)]
        runner, packed = self._executable.runner, self._executable.packed
        call = runner.prepare(self._queue, batch, tensors, self._offsets, *in_place, packed=packed)
        call.enqueue()
        return [self._delivered(result, out) for result, out in zip(call.results, outs, strict=True)]

    def _destination(self, out: GpuTensor | Array | None, updated: bool) -> GpuTensor | None:
        """A result that is written only in some places must start as what the caller's array holds."""
        return self._on_device(out) if out is not None and (updated or isinstance(out, GpuTensor)) else None

    def _delivered(self, result: GpuTensor, out: GpuTensor | Array | None) -> Any:
        if out is None:
            return (
                _downloaded(self._queue, result) if self._example is None else self._queue.give(result, self._example)
            )
        if not isinstance(out, GpuTensor):
            out[...] = _downloaded(self._queue, result).reshape(out.shape)
        return out

    def _on_device(self, given: GpuTensor | Array) -> GpuTensor:
        return given if isinstance(given, GpuTensor) else self._queue.upload(dense(given))


CUDA_EXECUTOR = GpuExecutor(CUDA, "kernel.py", 3, isa="sm_75", block_threads=1024, shared_bytes=48 << 10)
OPENCL_EXECUTOR = GpuExecutor(OPENCL, "kernel.cl", 2, isa="opencl", block_threads=64, shared_bytes=32 << 10)
