"""What a GPU must do for the runner. CUDA and OpenCL differ in nothing else."""

from __future__ import annotations

import functools
import importlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.gpu.plan import Image, Launch

ITEM_BYTES = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}
_LIBRARIES = {"cuda": "cupy", "opencl": "pyopencl"}


@dataclass(frozen=True)
class Facts:
    name: str
    isa: str
    """Such as `sm_90`, `opencl-gpu` or `opencl-cpu`."""
    block_threads: int
    shared_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Tensor:
    """A dense array in a device's memory."""

    handle: Any
    """What a kernel takes for its address."""
    shape: tuple[int, ...]
    dtype: str
    place: tuple[int, int]
    """An address space, and the first byte's place in it."""
    owner: Any
    """What keeps the memory alive."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def overlaps(self, other: Tensor) -> bool:
        (space, start), (other_space, other_start) = self.place, other.place
        return space == other_space and max(start, other_start) < min(start + self.nbytes, other_start + other.nbytes)


class Queue(Protocol):
    """A stream of work, done in order. Only `download`, `copy` and a timer wait for it."""

    def view(self, name: str, value: Any) -> Tensor:
        """The same memory as a user's array, which `Device.holds`."""

    def give(self, tensor: Tensor, example: Any) -> Any:
        """A tensor from `allocate`, as the kind of array that the example is."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    def upload(self, values: Array) -> Tensor:
        """The values are dense, and may change once this returns."""

    def download(self, tensor: Tensor, values: Array) -> None: ...

    def copy(self, tensor: Tensor) -> Tensor:
        """Any queue may use the copy."""

    def window(self, block: Tensor, start: int, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Part of a block of bytes. `start` is a multiple of 4,096."""

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None: ...

    def timer(self, enqueue: Callable[[], None]) -> Callable[[], float]:
        """A function that runs these launches and gives their seconds, by the device's events."""


class Device(Protocol):
    facts: Facts
    stream: Any
    """A stream of ours, on which launches can be timed."""

    def holds(self, value: Any) -> bool:
        """Whether this is an array in the memory of a device of this kind."""

    def load(self, image: Image) -> Mapping[str, Any]:
        """Its functions, by name."""

    def queue(self, stream: Any = None, example: Any = None) -> AbstractContextManager[Queue]:
        """The given stream, or else the one that the example's library is using. Errors inside become ours."""


def parse_device(name: object) -> tuple[str, int]:
    found = re.fullmatch(r"(cuda|opencl)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
    if not found:
        raise InputError(f"device must be 'cpu', 'fpga', or a GPU such as 'cuda:0' or 'opencl:0', not {name!r}")
    return found[1], int(found[2] or 0)


def open_device(name: str) -> Device:
    """Raises an InputError that says what is missing."""
    return _open(*parse_device(name))


@functools.cache
def _open(backend: str, index: int) -> Device:
    try:
        importlib.import_module(_LIBRARIES[backend])
    except ImportError as error:
        missing = f"{_LIBRARIES[backend]} cannot be imported ({str(error).strip().splitlines()[0]})"
        advice = f"install ragtune or ragtune-runtime with the extra [{backend}]"
        needs = "an NVIDIA GPU" if backend == "cuda" else "an OpenCL driver"
        raise InputError(f"there is no {backend} device here: {missing}. On a machine with {needs}, {advice}") from None
    device: Device = importlib.import_module(f"ragtune.runtime.gpu.{backend}").open_device(index)
    return device
