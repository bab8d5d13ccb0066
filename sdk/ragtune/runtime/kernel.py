"""A tuned operator. It checks each call's arguments, and its device's `Executable` does the rest."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime import autograd
from ragtune.runtime.arguments import Parameter, Shape
from ragtune.runtime.arrays import Array, dense, is_torch, like_first
from ragtune.runtime.bundle import Bundle, read_bundle, write_bundle
from ragtune.runtime.executors import device_for
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.recorder import LengthRecord


class Snapshot(NamedTuple):
    """All that a kernel is made of, in the form that a pickle holds."""

    bundle: bytes
    threads: int | None
    device: str
    scales: tuple[Any, ...] | None
    shapes: dict[str, Shape]
    """Of all that is bound."""
    arrays: dict[str, Array]
    packed: Any
    views: dict[str, Any]
    """The caller's own arrays, so that a kernel that is copied together with one views the copy."""


class Kernel:
    """A tuned operator. Call it with its arguments by name, from any number of threads."""

    def __init__(self, bundle: Bundle, threads: int | None = None, device: str = "cpu") -> None:
        device = device_for(device, bundle.manifest.backends)
        executor = get_executor(device)
        if threads not in (None, 1) and not executor.takes_threads:
            raise InputError(f"threads is for the CPU: leave it out for {device}")
        self.manifest = bundle.manifest
        self.library = executor.pick(bundle, executor.target(device), threads)
        self.executable = executor.load(bundle, self.library, device, threads)
        self.threads = self.executable.threads
        self._bundle, self._options = bundle, (threads, device)

        self._signature = signature = bundle.manifest.signature
        self._inputs = [Parameter(argument, signature) for argument in signature.inputs]
        self._results = [Parameter(argument, signature) for argument in signature.outputs]
        self._unbound = {parameter.name for parameter in self._inputs} | {*signature.offsets, *signature.named_sizes}
        self._optional = set(signature.offsets if signature.one_matrix else signature.named_sizes)
        self._returns_tuple = signature.has_tuple_of_results
        self._bound: dict[str, Shape] = {}
        self._checked = self._inputs
        """The inputs that each call checks against its batch."""
        self.tracked: list[Any] = []
        """The tensors that were bound while they required grad."""
        self._viewed: dict[str, Any] = {}
        """The arrays and tensors that each call reads where they lie, as the caller gave them."""
        self._scales: tuple[Any, ...] | None = None
        self._record: LengthRecord | None = None

    def __repr__(self) -> str:
        return f"<ragtune.Kernel {self.manifest.operator.kind}({', '.join(self._names())}) for {self.executable}>"

    def __copy__(self) -> Self:
        kernel = object.__new__(type(self))
        vars(kernel).update(vars(self))
        return kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.snapshot(),)

    def snapshot(self) -> Snapshot:
        """What is bound on a GPU is read back."""
        bundle, packed = self._bundle, self.executable.packed_weights()
        if packed is not None:
            bundle = Bundle(self.manifest.model_copy(update={"libraries": (self.library,)}), bundle.binaries)
        # PyTorch copies no tensor that is the result of a recorded operation.
        views = {name: x.detach() if is_torch(x) and not x.is_leaf else x for name, x in self._viewed.items()}
        arrays = dict(sorted(self.executable.bound_arrays(self._viewed).items()))
        shapes = dict(sorted(self._bound.items()))
        return Snapshot(write_bundle(bundle), *self._options, self._scales, shapes, arrays, packed, views)

    @property
    def bound_shapes(self) -> Mapping[str, Shape]:
        """Of the arguments that it has already."""
        return self._bound

    @property
    def stream(self) -> Any:
        """On a GPU, a stream of this kernel's device. For OpenCL, arrays must be made in its context."""
        return self.executable.stream

    @property
    def cycles(self) -> int | None:
        """On an FPGA, those of the latest call."""
        return self.executable.cycles

    def bind(self, /, **constants: Any) -> Self:
        """A kernel that has these arguments already. They are copied to its device, and weights are packed, once."""
        return self._bind(constants, in_place=False)

    def bind_view(self, /, **arrays: Any) -> Self:
        """As `bind`, but each call reads these arrays where they lie, as they then are. Weights are still packed."""
        return self._bind(arrays, in_place=True)

    def _bind(self, constants: Mapping[str, Any], in_place: bool) -> Self:
        bindable = [parameter.name for parameter in self._inputs if parameter.name in self._unbound]
        if not constants.keys() <= set(bindable):
            self._refuse_names(constants, bindable)
        kernel, given = copy.copy(self), {}
        kernel._unbound = self._unbound - constants.keys()
        kernel.tracked = self.tracked + autograd.tracked_inputs(constants.values())
        with self.executable.session(constants, (), None) as session:
            for parameter in self._inputs:
                if parameter.name in constants:
                    given[parameter.name] = values = session.view(parameter, constants[parameter.name])
                    parameter.check_constant(values.shape)
                    if parameter.bits and isinstance(values, np.ndarray):
                        parameter.check_bits(values)
                    if in_place and isinstance(values, np.ndarray):
                        parameter.check_in_place(constants[parameter.name])
            kernel.executable = session.bind(given, kernel._unbound, in_place)
        kernel._bound = self._bound | {name: values.shape for name, values in given.items()}
        if in_place:
            only_packed = set(self.library.packs) - set(self.library.reads)
            viewed = {name: x for name, x in constants.items() if isinstance(x, np.ndarray) or is_torch(x)}
            kernel._viewed = self._viewed | {name: x for name, x in viewed.items() if name not in only_packed}
        kernel._checked = [each for each in self._checked if not (each.is_static and each.name in given)]
        return kernel

    def with_scales(self, inputs: Sequence[Any], outputs: Any = None, bits: int = 16) -> Self:
        """On an FPGA, a kernel that uses these scales, as `Scales` has them, and none from the data. Bind after."""
        kernel = copy.copy(self)
        kernel.executable = self.executable.with_scales(inputs, outputs, bits)
        kernel._scales = copy.deepcopy((inputs, outputs, bits))
        return kernel

    def record_lengths(self) -> LengthRecord:
        """Count the lengths of this kernel's calls from now on, and those of kernels that are later bound from it.

        Asking again gives the same record.
        """
        if self._record is None:
            self._record = LengthRecord(self._signature.offsets, self._signature.segments)
        return self._record

    def __call__(self, /, *positional: object, out: Any = None, **arguments: Any) -> Any:
        """The result, as the kind of array that the inputs are. With `out`, it is written there.

        Several results are a tuple, and so is their `out`, with None for any that should be new.
        On a GPU, `stream` is the stream to run on.
        """
        stream = None
        if positional or arguments.keys() != self._unbound:
            if self.executable.takes_stream and "stream" not in self._unbound:  # else an expression's own input
                stream = arguments.pop("stream", None)
            self._check_names(positional, arguments)
        if out is not None or self.tracked or autograd.may_record(arguments.values()):
            run = functools.partial(self._call, arguments, out, stream)
            return autograd.call(run, (*arguments.values(), *self.tracked), out)
        shortcut = self.executable.shortcut
        result = shortcut(arguments) if shortcut and self._record is None else None
        if result is None:
            return self._call(arguments, out, stream)
        return (result,) if self._returns_tuple else result

    def _call(self, arguments: Mapping[str, Any], out: Any, stream: Any) -> Any:
        several = self._returns_tuple
        outs = () if out is None else self._checked_tuple(out) if several else (out,)
        if self._signature.named_sizes:
            arguments = {**self._sizes_of(outs, arguments), **arguments}
        with self.executable.session(arguments, outs, stream) as session:
            given, shapes = {}, self._bound.copy()
            for parameter in self._checked:
                if (name := parameter.name) not in shapes:
                    given[name] = values = session.view(parameter, arguments[name])
                    shapes[name] = values.shape
            batch = session.batch(arguments, shapes)
            for parameter in self._checked:
                parameter.check_shape(shapes[parameter.name], batch)
                if parameter.index_into:
                    indices = given.get(parameter.name, self.executable.constants.get(parameter.name))
                    if isinstance(indices, np.ndarray):  # Those in a device's memory are never read back.
                        parameter.check_indices(indices, batch)
                elif parameter.bits and isinstance(given.get(parameter.name), np.ndarray):
                    parameter.check_bits(given[parameter.name])
            destinations: list[Any] = []
            for parameter, value in zip(self._results, outs, strict=False):
                destinations.append(None if value is None else session.view(parameter, value))
                if value is not None:
                    parameter.check_destination(destinations[-1], batch)
            results = session.run(batch, given, destinations)
        if self._record is not None and batch.has_lengths:
            self._record.add(batch.offsets, batch.segments)
        if outs and all(each is not None for each in outs):
            return out if isinstance(out, tuple) or not several else outs
        inputs = [arguments[name] for name in given]
        pairs = itertools.zip_longest(outs, results)
        returned = tuple(like_first(inputs, result) if own is None else own for own, result in pairs)
        return returned if several else returned[0]

    def _sizes_of(self, outs: Sequence[Any], arguments: Mapping[str, Any]) -> dict[str, int]:
        """A size that is not given by name is that of an `out` that has it."""
        sizes: dict[int | str, int] = {}
        for output, parameter, out in zip(self._signature.outputs, self._results, outs, strict=False):
            if output.layout != "flat" and hasattr(out, "shape"):
                parameter.check_constant(tuple(out.shape))
                sizes |= dict(zip(reversed(output.dims), reversed(out.shape), strict=False))
        for name in self._signature.named_sizes:
            if name not in arguments and name not in sizes:
                updated = [each.name for each in self._signature.outputs if each.updated and name in each.dims]
                advice = (
                    f"give {updated[0]} in out, to be written in place" if updated else f"give it, as in {name}=100"
                )
                raise InputError(f"{name} is missing: no input gives this size, so {advice}")
        return {name: int(sizes[name]) for name in self._signature.named_sizes if name in sizes}

    def _checked_tuple(self, out: Any) -> tuple[Any, ...]:
        if len(self._results) == 1 and not isinstance(out, tuple):
            return (out,)
        if not isinstance(out, tuple) or len(out) != len(self._results):
            raise InputError(f"out must be a tuple of arrays, for {', '.join(each.name for each in self._results)}")
        return out

    def _check_names(self, positional: tuple[object, ...], arguments: Mapping[str, Any]) -> None:
        if positional:
            raise InputError(f"give the arguments by name: {', '.join(f'{name}=...' for name in self._names())}")
        if not self._unbound - self._optional <= arguments.keys() <= self._unbound:
            self._refuse_names(arguments, self._names())

    def _names(self) -> list[str]:
        names = [
            *(parameter.name for parameter in self._inputs),
            *self._signature.offsets,
            *self._signature.named_sizes,
        ]
        return [name for name in names if name in self._unbound]

    def _refuse_names(self, given: Collection[str], expected: Collection[str]) -> NoReturn:
        problems = [f"{n} is {'already bound' if n in self._bound else 'unknown'}" for n in given if n not in expected]
        problems = problems or [f"{name} is missing" for name in expected if name not in {*given, *self._optional}]
        raise InputError(f"{', '.join(problems)}: the arguments here are {', '.join(expected)}")


def _restore(snapshot: Snapshot) -> Kernel:
    try:
        kernel = Kernel(read_bundle(snapshot.bundle), snapshot.threads, snapshot.device)
    except BundleError as error:
        if snapshot.packed is None:
            raise
        advice = "This kernel's weights are packed for one library: pickle it unbound, and bind them here"
        raise BundleError(f"{error}. {advice}") from None
    if snapshot.scales:
        kernel = kernel.with_scales(*snapshot.scales)
    # Zeros stand for the weights that are left only in packed form, until that form replaces theirs.
    gone = snapshot.shapes.keys() - snapshot.arrays.keys() - snapshot.views.keys()
    zeros = {
        each.name: np.zeros(snapshot.shapes[each.name], each.dtype) for each in kernel._inputs if each.name in gone
    }
    if snapshot.arrays or zeros:
        kernel = kernel.bind(**snapshot.arrays, **zeros)
    if snapshot.views:
        kernel = kernel.bind_view(**{name: x if is_torch(x) else dense(x) for name, x in snapshot.views.items()})
    if snapshot.packed is not None:
        kernel.executable.restore_packed(snapshot.packed)
    return kernel
