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
from ragtune.runtime.executors.gpu.plan import GpuImage, Launch

ITEM_BYTES = {"bool": 1, "int8": 1, "uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


@dataclass(frozen=True)
class Facts:
    name: str
    isa: str
    """Such as `sm_90`, `opencl-gpu` or `opencl-cpu`."""
    block_threads: int
    shared_bytes: int
    memory_bytes: int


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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def overlaps(self, other: GpuTensor) -> bool:
        (space, start), (other_space, other_start) = self.place, other.place
        return space == other_space and max(start, other_start) < min(start + self.nbytes, other_start + other.nbytes)


class Queue(Protocol):
    """A stream of work, done in order. Only `download`, `copy` and a timer wait for it."""

    def view(self, name: str, value: Any) -> GpuTensor:
        """The same memory as a user's array, which `GpuDevice.holds`."""

    def give(self, tensor: GpuTensor, example: Any) -> Any:
        """A tensor from `allocate`, as the kind of array that the example is."""

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GpuTensor: ...

    def upload(self, values: Array) -> GpuTensor:
        """The values are dense, and may change once this returns."""

    def download(self, tensor: GpuTensor, values: Array) -> None: ...

    def copy(self, tensor: GpuTensor) -> GpuTensor:
        """Any queue may use the copy."""

    def window(self, block: GpuTensor, start: int, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        """Part of a block of bytes. `start` is a multiple of 4,096."""

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None: ...

    def timer(self, enqueue: Callable[[], None]) -> Callable[[], float]:
        """A function that runs these launches and gives their seconds, by the device's events."""


class GpuDevice(Protocol):
    facts: Facts
    stream: Any
    """A stream of ours, on which launches can be timed."""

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

    def index(self, device: str) -> int:
        found = re.fullmatch(f"{self.name}(?::([0-9]{{1,4}}))?", device)
        if not found:
            raise InputError(f"device must be a GPU such as '{self.name}:0', not {device!r}")
        return int(found[1] or 0)

    def open(self, device: str) -> GpuDevice:
        """Raises an InputError that says what is missing."""
        return _open(self, self.index(device))


CUDA, OPENCL = GpuApi("cuda", "cupy", "an NVIDIA GPU"), GpuApi("opencl", "pyopencl", "an OpenCL driver")


@functools.cache
def _open(api: GpuApi, index: int) -> GpuDevice:
    try:
        importlib.import_module(api.library)
    except ImportError as error:
        missing = f"{api.library} cannot be imported ({str(error).strip().splitlines()[0]})"
        advice = f"On a machine with {api.needs}, install ragtune or ragtune-runtime with the extra [{api.name}]"
        raise InputError(f"there is no {api.name} device here: {missing}. {advice}") from None
    device: GpuDevice = importlib.import_module(f"{__package__}.{api.name}").open_device(index)
    return device
