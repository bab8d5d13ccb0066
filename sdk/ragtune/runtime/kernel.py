"""`load`, and the kernel that it returns."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn, Self

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime import autograd
from ragtune.runtime.arguments import Batch, Parameter
from ragtune.runtime.arrays import Array, is_dense, like_first
from ragtune.runtime.bundle import Bundle, Source, read_bundle
from ragtune.runtime.cpu import CpuRunner, pick_library, thread_count
from ragtune.runtime.gpu.device import parse_device
from ragtune.runtime.manifest import Manifest
from ragtune.runtime.memory import ResultMemory, address_of
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import is_model_bundle
from ragtune.runtime.recorder import LengthRecord
from ragtune.runtime.shortcut import Shortcut


def load(path: Source, threads: int | None = None, device: str = "cpu") -> Any:
    """Open a bundle, from a path or its bytes: a `Kernel`, or a `Model`. This never tunes, and needs no server.

    `threads` defaults to the tuned count, capped by the CPUs that this process may use.
    `device` may be a GPU, such as "cuda:0" or "opencl:0"; "fpga", an FPGA's simulator; or a board's, "fpga:uio0".
    """
    if threads is not None and (isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads must be a whole number from 1, not {threads!r}")
    is_fpga = isinstance(device, str) and device.partition(":")[0] == "fpga"
    if device != "cpu" and not is_fpga:
        parse_device(device)
    if is_model_bundle(path):
        return Model(path, threads, device)
    bundle = read_bundle(path)
    if device == "cpu" and any(library.target.backend != "fpga" for library in bundle.manifest.libraries):
        return Kernel(bundle, threads)
    device = "fpga" if device == "cpu" else device  # Its simulator runs on the CPU.
    if threads not in (None, 1):
        raise InputError(f"threads is for the CPU: leave it out for {device}")
    if device.startswith("fpga"):
        from ragtune.runtime.fpga.kernel import FpgaKernel

        return FpgaKernel(bundle, device)
    from ragtune.runtime.gpu.kernel import GpuKernel

    return GpuKernel(bundle, device)


class Kernel:
    """A tuned operator. Call it with its arguments by name, from any number of threads."""

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        self._read_signature(bundle.manifest)
        if "cpu" not in (backends := {library.target.backend for library in self.manifest.libraries}):
            classes = ", ".join(sorted({library.target.device_class for library in self.manifest.libraries}))
            devices = " or ".join(f"device='{backend}{':0' * (backend != 'fpga')}'" for backend in sorted(backends))
            raise BundleError(f"nothing in this bundle runs on a CPU: it is for {classes}, so load it with {devices}")
        self.library = pick_library(self.manifest.libraries, threads)
        self.threads = thread_count(threads, self.library.threads)
        self._runner = CpuRunner(bundle.binaries[self.library.digest])
        self._memory = ResultMemory()
        self._packed: tuple[Array | None, int] = (None, 0)
        self._shortcut = self._find_shortcut()

    def _read_signature(self, manifest: Manifest) -> None:
        self.manifest, self._signature = manifest, manifest.signature
        self._inputs = [Parameter(argument, self._signature) for argument in self._signature.inputs]
        self._result = Parameter(self._signature.outputs[0], self._signature)
        self._unbound = {parameter.name for parameter in self._inputs} | set(self._signature.offsets)
        self._optional = set(self._signature.offsets if self._signature.one_matrix else ())
        self._reads_shapes = bool(self._signature.sizes or self._optional)
        self._bound: dict[str, tuple[tuple[int, ...], Array | None, int]] = {}
        """Shape, copy and address. There is no copy of an input that is read only in its packed form."""
        self._tracked: list[Any] = []
        """The tensors that were bound while they required grad."""
        self._record: LengthRecord | None = None

    def __repr__(self) -> str:
        kind, target = self.manifest.operator.kind, self.library.target
        return f"<ragtune.Kernel {kind}({', '.join(self._names())}) for {target.device_class}, threads={self.threads}>"

    def bind(self, /, **constants: Any) -> Kernel:
        """A kernel that has these arguments already. They are copied, and weights are packed, once."""
        kernel, given = self._binding(constants), {}
        for parameter in self._inputs:
            if parameter.name in constants:
                given[parameter.name] = parameter.view(constants[parameter.name])
                parameter.check_constant(given[parameter.name].shape)
        packs = set(self.library.packs)
        pack_now = bool(packs & given.keys()) and not packs & kernel._unbound
        only_packed = packs - set(self.library.reads) if pack_now else set()
        for name, values in given.items():
            kept = values if name in only_packed and is_dense(values) else np.array(values, order="C")
            kernel._bound[name] = (kept.shape, kept, address_of(kept))
        if pack_now:
            addresses = [kernel._bound[p.name][2] if p.name in packs else 0 for p in self._inputs]
            unused = [0] * len(self._signature.offsets + self._signature.sizes)
            packed = self._runner.pack(array("q", [self.threads, 0, 0, 0, 0, 0, *addresses, *unused]))
            kernel._packed = (packed, address_of(packed))
            kernel._bound |= {name: (kernel._bound[name][0], None, 0) for name in only_packed}
        kernel._shortcut = kernel._find_shortcut()
        return kernel

    def _find_shortcut(self) -> Shortcut | None:
        if not Shortcut.suits(self._signature, self._bound):
            return None
        addresses = [self._bound[p.name][2] if p.name in self._bound else -1 for p in self._inputs]
        frame = [self.threads, 0, 0, 0, self._packed[1], 0, *addresses, 0]
        return Shortcut(self._signature, frame, self._runner, self._memory)

    def record_lengths(self) -> LengthRecord:
        """Count the lengths of this kernel's calls from now on, and those of kernels that are later bound from it.

        Asking again gives the same record.
        """
        if self._record is None:
            self._record = LengthRecord(self._signature.offsets, self._signature.segments)
        return self._record

    def __call__(self, /, *positional: object, out: Any = None, **arguments: Any) -> Any:
        """The result, as the kind of array that the inputs are. With `out`, it is written there."""
        self._check_call(positional, arguments)
        return autograd.call(lambda: self._run(arguments, out), (*arguments.values(), *self._tracked), out)

    def _run(self, arguments: Mapping[str, Any], out: Any) -> Any:
        usual = self._shortcut if out is None and self._record is None else None
        result = usual.run(arguments) if usual else None
        return self._call(arguments, out) if result is None else result

    def _call(self, arguments: Mapping[str, Any], out: Any) -> Any:
        given = {p.name: p.view(arguments[p.name]) for p in self._inputs if p.name not in self._bound}
        batch = Batch(self._signature, arguments, self._shapes(given) if self._reads_shapes else {})
        addresses = []
        for parameter in self._inputs:
            if bound := self._bound.get(parameter.name):
                shape, values, address = bound
            else:
                values = given[parameter.name]
                if not is_dense(values):
                    values = given[parameter.name] = np.array(values, order="C")
                shape, address = values.shape, address_of(values)
            parameter.check_shape(shape, batch)
            if parameter.index_into and values is not None:
                parameter.check_indices(values, batch)
            addresses.append(address)
        addresses += [offsets.buffer_info()[0] for offsets in batch.offsets.values()]
        addresses += batch.sizes.values()

        destination = None if out is None else self._destination(out, batch)
        if destination is not None and is_dense(destination) and not _overlaps(destination, given.values()):
            result = destination
        else:
            result = self._memory.take(self._result.shape(batch), self._result.dtype)
        if result.size:
            head = [self.threads, batch.segments, 0, 0, self._packed[1], address_of(result)]
            self._runner.run(array("q", head + addresses))
        if self._record is not None:
            self._record.add(batch.offsets, batch.segments)

        if destination is None:
            return like_first((arguments[name] for name in given), result)
        if result is not destination:
            destination[...] = result.reshape(destination.shape)
        return out

    def _binding(self, constants: Mapping[str, Any]) -> Self:
        """A copy that no longer takes these arguments. The caller gives it their values."""
        if not constants.keys() <= self._unbound - set(self._signature.offsets):
            self._refuse_names(constants, [name for name in self._names() if name not in self._signature.offsets])
        kernel = copy.copy(self)
        kernel._unbound, kernel._bound = self._unbound - constants.keys(), dict(self._bound)
        kernel._tracked = self._tracked + autograd.tracked_inputs(constants.values())
        return kernel

    def _check_call(self, positional: tuple[object, ...], arguments: Mapping[str, Any]) -> None:
        if positional:
            raise InputError(f"give the arguments by name: {', '.join(f'{name}=...' for name in self._names())}")
        if arguments.keys() != self._unbound and arguments.keys() != self._unbound - self._optional:
            self._refuse_names(arguments, self._names())

    def _destination(self, out: Any, batch: Batch) -> Array:
        values = self._result.view(out, "out")
        self._result.check_result(values.shape, batch)
        if not values.flags.writeable:
            raise InputError("out is read-only")
        return values

    def _shapes(self, given: dict[str, Array]) -> dict[str, tuple[int, ...]]:
        return {name: values.shape for name, values in given.items()} | {n: b[0] for n, b in self._bound.items()}

    def _names(self) -> list[str]:
        names = [*(parameter.name for parameter in self._inputs), *self._signature.offsets]
        return [name for name in names if name in self._unbound]

    def _refuse_names(self, given: Collection[str], expected: Collection[str]) -> NoReturn:
        problems = [f"{n} is {'already bound' if n in self._bound else 'unknown'}" for n in given if n not in expected]
        problems = problems or [f"{name} is missing" for name in expected if name not in {*given, *self._optional}]
        raise InputError(f"{', '.join(problems)}: the arguments here are {', '.join(expected)}")


def _overlaps(destination: Array, inputs: Iterable[Array]) -> bool:
    return any(np.may_share_memory(destination, values) for values in inputs)
