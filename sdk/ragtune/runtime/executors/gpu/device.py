"""What a GPU must do for the runner. CUDA and OpenCL differ in nothing else."""

from __future__ import annotations

import functools
import importlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.gpu.plan import GpuImage, Launch

ITEM_BYTES = {"bool": 1, "int8": 1, "uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}
_SHORTEST_TIMED, _MOST_REPEATS = 3e-4, 32
ReadyLaunch = tuple[Any, Launch, int, list[Any]]
"""A function, its launch, the blocks and the arguments."""


@dataclass(frozen=True)
class Facts:
    name: str
    isa: str
    """Such as `sm_90`, `opencl-gpu` or `opencl-cpu`."""
    block_threads: int
    shared_bytes: int
    memory_bytes: int
    processors: int


def generation_of(isa: str) -> int:
    """90 for `sm_90`, and 0 for what is not NVIDIA's."""
    return int(isa[3:]) if isa.startswith("sm_") and isa[3:].isdecimal() else 0


@dataclass(frozen=True)
class GpuTensor:
    """A dense array in a device's memory."""

    handle: Any
    """What a kernel takes for its address."""
    shape: tuple[int, ...]
    dtype: str
    place: tuple[int, int]
    """An address space, and the first byte's place in it."""
    owner: Any
    """What keeps the memory alive."""

    @classmethod
    def at_address(cls, address: int, shape: tuple[int, ...], dtype: str, owner: Any) -> Self:
        """On a device with one address space, whose kernels take plain addresses."""
        return cls(np.uint64(address), shape, dtype, (0, address), owner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def overlaps(self, other: GpuTensor) -> bool:
        (space, start), (other_space, other_start) = self.place, other.place
        return space == other_space and max(start, other_start) < min(start + self.nbytes, other_start + other.nbytes)


class Queue(Protocol):
    """A stream of work, done in order. Only `download`, `copy`, `wait` and a timer wait for it."""

    def view(self, name: str, value: Any) -> GpuTensor:
        """The same memory as a user's array, which `GpuDevice.holds`."""

    def give(self, tensor: GpuTensor, example: Any) -> Any:
        """A tensor from `allocate`, as the kind of array that the example is."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GpuTensor: ...

    def upload(self, values: Array) -> GpuTensor:
        """The values are dense, and may change once this returns."""

    def write(self, tensor: GpuTensor, values: Array) -> None:
        """As `upload`, into the start of memory that is there."""

    def download(self, tensor: GpuTensor, values: Array) -> None: ...

    def wait(self) -> None: ...

    def copy(self, tensor: GpuTensor) -> GpuTensor:
        """Any queue may use the copy."""

    def window(self, block: GpuTensor, start: int, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        """Part of a block of bytes. `start` is a multiple of 4,096."""

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None: ...

    def recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A function that makes these launches on this queue, in the quickest way that the device has."""

    def timer(self, launches: Sequence[ReadyLaunch]) -> Callable[[], float]:
        """A function that runs these launches and gives their seconds, by the device's events."""


class GpuDevice(Protocol):
    facts: Facts
    stream: Any
    """A stream of ours, on which launches can be timed."""

    def new_stream(self) -> Any: ...

    def holds(self, value: Any) -> bool:
        """Whether this is an array in the memory of a device of this kind."""

    def load(self, image: GpuImage) -> Mapping[str, Any]:
        """Its functions, by name."""

    def queue(self, stream: Any = None, example: Any = None) -> AbstractContextManager[Queue]:
        """The given stream, or else the one that the example's library is using. Errors inside become ours."""


@dataclass(frozen=True)
class GpuApi:
    name: str
    """Of its back end, and of its module here."""
    library: str
    needs: str
    stand_in: str | None = None
    """The name of a device that only emulates one, and of its module here."""

    def open(self, device: str) -> GpuDevice:
        """Raises an InputError that says what is missing."""
        if self.stand_in and device == f"{self.name}:{self.stand_in}":
            return _open(self.stand_in, 0)
        found = re.fullmatch(f"{self.name}(?::([0-9]{{1,4}}))?", device)
        if not found:
            raise InputError(f"device must be a GPU such as '{self.name}:0', not {device!r}")
        try:
            importlib.import_module(self.library)
        except ImportError as error:
            missing = f"{self.library} cannot be imported ({str(error).strip().splitlines()[0]})"
            advice = f"On a machine with {self.needs}, install ragtune or ragtune-runtime with the extra [{self.name}]"
            raise InputError(f"there is no {self.name} device here: {missing}. {advice}") from None
        return _open(self.name, int(found[1] or 0))


CUDA = GpuApi("cuda", "cupy", "an NVIDIA GPU", "interpreter")
OPENCL = GpuApi("opencl", "pyopencl", "an OpenCL driver")


@functools.cache
def _open(module: str, index: int) -> GpuDevice:
    device: GpuDevice = importlib.import_module(f"{__package__}.{module}").open_device(index)
    return device


def repeated_timer(timer_of: Callable[[int], Callable[[], float]]) -> Callable[[], float]:
    """The seconds of one run, from a timer of so many. Starting a graph takes as long as a small kernel does."""
    once = timer_of(1)
    repeats = min(int(_SHORTEST_TIMED / max(once(), _SHORTEST_TIMED / _MOST_REPEATS)), _MOST_REPEATS)
    if repeats < 2:
        return once
    several = timer_of(repeats)
    return lambda: several() / repeats
