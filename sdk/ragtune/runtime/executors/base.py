"""What a back end gives the runtime.

An `Executor` answers for a kind of device. It picks a bundle's library and loads it as an `Executable`, which a
`Kernel` calls once it has checked the arguments. A device that works on NumPy arrays extends `HostExecutable`.
"""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime.arguments import Batch, Parameter, Shape
from ragtune.runtime.arrays import Array, dense, is_dense
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors import find_executor, unknown_device, usual_backend
from ragtune.runtime.manifest import Library, Manifest, Signature
from ragtune.runtime.memory import ReusedMemory, aligned_copy
from ragtune.runtime.target import Target


def get_executor(device: str) -> Executor:
    """For a back end's name, or for one of its devices, as in "cuda:1"."""
    executor: Executor | None = find_executor(device.partition(":")[0]) if isinstance(device, str) else None
    if executor is None:
        raise unknown_device(device)
    return executor


def device_to_load(kernels: Iterable[Manifest]) -> str | None:
    """The `device` that `load` needs for a bundle of these kernels, if it needs one."""
    return next(filter(None, (get_executor(usual_backend(each.backends)).device_hint for each in kernels)), None)


class Executor(ABC):
    name: str
    """The `backend` of its targets."""
    title: str
    """For messages, as in "an FPGA"."""
    suffix = "json"
    """Of a library's file in a bundle. A release that lacks this executor looks for "json"."""
    format_version = 2
    """The oldest format that can hold its libraries."""
    device_hint: str | None = None
    """The `device` that `load` needs for its libraries. None if they run on the CPU, as a simulator does."""
    takes_threads = False
    sequence: str | None = None
    """The class that runs a whole model's calls, as "module:name"."""
    is_simulated = False

    @abstractmethod
    def target(self, device: str) -> Target:
        """This machine's device. Raises an InputError that says what is missing."""

    @abstractmethod
    def baseline(self, target: Target) -> Target | None:
        """The target that every device of this one's architecture can run. None for an unknown architecture."""

    @abstractmethod
    def load(self, bundle: Bundle, library: Library, device: str, threads: int | None) -> Executable: ...

    def source_files(self, bundle: Bundle, library: Library) -> dict[str, bytes]:
        """By name. There are none for a library of machine code."""
        return {}

    def runs(self, bundle: Bundle, library: Library, here: Target) -> bool:
        return library.target.backend == self.name

    def pick(self, bundle: Bundle, here: Target, threads: int | None = None) -> Library:
        """The best of the libraries that run here. It warns if the tuned one does not."""
        libraries = bundle.manifest.libraries
        usable = [library for library in libraries if self.runs(bundle, library, here)]
        if not usable:
            raise BundleError(f"nothing in this bundle runs on {self._refusal(libraries, here)}")
        chosen = min(usable, key=lambda library: self._rank(library, here, threads))
        chosen.check_calling_convention()
        ours = [library for library in libraries if library.target.arch == here.arch]
        if chosen.target.is_baseline and len(usable) < len(ours):
            message = f"{self._shortfall(ours, here)}, so the bundle's slower baseline library is used"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        return chosen

    def _rank(self, library: Library, here: Target, threads: int | None) -> tuple[int, ...]:
        """The least is picked, and the first of equals."""
        return library.target.device_class != here.device_class, library.target.is_baseline

    def _refusal(self, libraries: Sequence[Library], here: Target) -> str:
        """The words after "nothing in this bundle runs on"."""
        return f"{self.title}: it is for {', '.join(sorted({each.target.device_class for each in libraries}))}"

    def _shortfall(self, libraries: Sequence[Library], here: Target) -> str:
        """Why the tuned library does not run here."""
        return f"the tuned library is beyond {here.model}"


class Session(Protocol):
    """The device, for the length of one call or one `bind`. A tensor is a NumPy array, or one in its own memory."""

    def view(self, parameter: Parameter, value: Any) -> Any:
        """A user's array as a tensor of the parameter's dtype."""

    def batch(self, arguments: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Batch: ...

    def bind(self, constants: Mapping[str, Any], unbound: Collection[str], in_place: bool = False) -> Executable:
        """An executable that has these tensors, or copies of them. Its calls will bring the `unbound` arguments."""

    def run(self, batch: Batch, inputs: Mapping[str, Any], outs: Sequence[Any]) -> Sequence[Any]:
        """The results. `outs` has a tensor to write each to or None, or is empty."""


class Executable(ABC):
    """A library, loaded on a device."""

    threads = 1
    takes_stream = False
    stream: Any = None
    device: Any = None
    """The accelerator that it runs on."""
    cycles: int | None = None
    seconds: float | None = None
    """Of the latest call, if the device counts its cycles."""
    shortcut: Callable[[Mapping[str, Any]], Any] | None = None
    """A whole call in fewer steps, with checks of its own. It gives None for a call that it leaves to `Kernel`."""

    def __init__(self, signature: Signature, library: Library) -> None:
        self.signature, self.library = signature, library
        self.constants: dict[str, Array] = {}
        """The bound inputs that are kept in the CPU's memory. Indices always are, if they came from there."""
        self.views: frozenset[str] = frozenset()
        """Those that are still the caller's own memory."""

    def __str__(self) -> str:
        return self.library.target.device_class

    @abstractmethod
    def session(
        self, arguments: Mapping[str, Any], outs: Sequence[Any], stream: Any
    ) -> AbstractContextManager[Session]:
        """The arguments and `outs` are the user's own arrays."""

    def timer(self, arrays: Mapping[str, Array]) -> Callable[[], float] | None:
        """A function that runs on all these arguments and gives the seconds, if the device has a clock for that."""
        return None

    def bound_arrays(self, skipped: Collection[str]) -> dict[str, Array]:
        """The bound inputs that are still there as they were given, in the CPU's memory."""
        return {name: values for name, values in self.constants.items() if name not in skipped}

    def packed_weights(self) -> Any:
        """For a pickle, since no copy is kept of a weight that is read only in this form. None if there are none."""
        return None

    def restore_packed(self, packed: Any) -> None:
        """Into one of the same library, which has just been bound to placeholders and which nothing else uses yet."""
        raise InputError(f"a kernel for {self} cannot take packed weights")

    def with_scales(self, inputs: Sequence[Any], outputs: Any, bits: int) -> Executable:
        raise InputError(f"scales are for an accelerator that computes in int8, and this kernel is for {self}")


class HostExecutable(Executable):
    """One that works on arrays in the CPU's memory. It is its own session."""

    def __init__(self, signature: Signature, library: Library) -> None:
        super().__init__(signature, library)
        self._results = [(Parameter(output, signature), ReusedMemory()) for output in signature.outputs]

    @abstractmethod
    def compute(self, batch: Batch, inputs: Mapping[str, Array], results: Sequence[Array]) -> None:
        """Fill the results, from these inputs and the bound ones. All are dense, and no result overlaps them."""

    def session(self, arguments: Mapping[str, Any], outs: Sequence[Any], stream: Any) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    view = staticmethod(Parameter.view)

    def batch(self, arguments: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Batch:
        return Batch(self.signature, arguments, shapes)

    def bind(self, constants: Mapping[str, Array], unbound: Collection[str], in_place: bool = False) -> Self:
        bound = copy.copy(self)
        if in_place:
            bound.constants, bound.views = self.constants | dict(constants), self.views | constants.keys()
        else:
            bound.constants = self.constants | {name: aligned_copy(values) for name, values in constants.items()}
        return bound

    def run(self, batch: Batch, inputs: Mapping[str, Array], outs: Sequence[Array | None]) -> list[Array]:
        arrays = {}
        for name, values in inputs.items():
            arrays[name] = dense(values)
        results: list[Array] = []
        copies = []
        views = [self.constants[name] for name in self.views if name in self.constants]
        for at, (parameter, memory) in enumerate(self._results):
            out = outs[at] if outs else None
            if out is not None and _is_usable(out, (*arrays.values(), *views, *results)):
                results.append(out)
                continue
            results.append(memory.take(parameter.shape(batch), parameter.dtype)[0])
            if self.signature.outputs[at].updated:
                results[at][...] = 0 if out is None else out.reshape(results[at].shape)
            if out is not None:
                copies.append((out, results[at]))
        self.compute(batch, arrays, results)
        for out, result in copies:
            out[...] = result.reshape(out.shape)
        return results


def _is_usable(out: Array, others: Iterable[Array]) -> bool:
    """Whether a result can be written straight there."""
    for other in others:
        if np.may_share_memory(out, other):
            return False
    return is_dense(out)
