"""An NVIDIA GPU, through CuPy.

Nothing here may make CuPy compile, as `RawModule` and `ndarray.copy` do: it would need a CUDA toolkit's headers.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ragtune.errors import BundleError, InputError, RagtuneError
from ragtune.runtime.arrays import Array, dtype_named, is_torch
from ragtune.runtime.executors.gpu.device import Facts, GpuTensor, ReadyLaunch, repeated_timer
from ragtune.runtime.executors.gpu.dlpack import CUDA_DEVICE_TYPES, read_capsule
from ragtune.runtime.executors.gpu.plan import GpuImage, Launch

_FAULTS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError, MemoryError)
_SHARED_WITHOUT_ASKING = 48 << 10
_LIMITS = ("maxThreadsPerBlock", "sharedMemPerBlockOptin", "totalGlobalMem", "multiProcessorCount")
_LEGACY_STREAM = 1
"""DLPack's number for the stream whose address is 0."""


def open_device(index: int) -> CudaDevice:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise InputError(f"there is no cuda device here: no NVIDIA GPU or driver was found ({error})") from None
    if index >= count:
        raise InputError(f"there is no cuda:{index}: this machine has {count} NVIDIA GPUs")
    return CudaDevice(index)


@dataclass(frozen=True)
class _ForeignStream:
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.index, found = index, cupy.cuda.runtime.getDeviceProperties(index)
        limits = (found[name] for name in _LIMITS)
        self.facts = Facts(found["name"].decode(), f"sm_{found['major']}{found['minor']}", *limits)
        self.stream = self.new_stream()

    def new_stream(self) -> Any:
        with self.queue():
            return cupy.cuda.Stream(non_blocking=True)

    def holds(self, value: Any) -> bool:
        return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in CUDA_DEVICE_TYPES

    def load(self, image: GpuImage) -> Mapping[str, Any]:
        """The stored machine code if the driver takes it. Otherwise the driver compiles the PTX for this GPU."""
        launches = image.plan.launches
        with self.queue():
            if not image.compiled:
                return _functions(image.cubin, lambda: machine_code(image.source, self.facts.isa), launches)
            functions: dict[str, Any] = {}
            for launch in launches:
                own = image.compiled[launch.kernel]
                functions |= _functions(own.cubin, own.ptx.encode, [launch])
            return functions

    @contextlib.contextmanager
    def queue(self, stream: Any = None, example: Any = None) -> Iterator[CudaQueue]:
        try:
            with cupy.cuda.Device(self.index):
                if stream is None and is_torch(example):
                    stream = sys.modules["torch"].cuda.current_stream(self.index)
                callers = cupy.cuda.get_current_stream()
                chosen = callers if stream is None else _stream_of(stream)
                if chosen.ptr and chosen.is_capturing():
                    raise InputError("a call cannot be captured in a CUDA graph: its memory is freed when it returns")
                with chosen:
                    yield CudaQueue(self.index, chosen, callers)
        except _FAULTS as error:
            raise RagtuneError(f"cuda:{self.index} failed: {error}") from None


def machine_code(source: str, architecture: str) -> bytes:
    """Of release 0.1.0's CUDA C++, by NVRTC alone."""
    nvrtc = cupy.cuda.nvrtc
    try:
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, (f"--gpu-architecture={architecture}",))
            return bytes(nvrtc.getCUBIN(program))
        finally:
            nvrtc.destroyProgram(program)
    except (RuntimeError, ImportError) as error:
        raise BundleError(f"the bundle's source does not compile for {architecture}: {error}") from None


def _functions(cubin: bytes, otherwise: Callable[[], bytes], launches: Sequence[Launch]) -> dict[str, Any]:
    driver = cupy.cuda.driver

    def loaded(code: bytes) -> dict[str, Any]:
        # It is unloaded with its last function. A `RawModule` would stay in CuPy's cache for good.
        module = cupy.cuda.Module()
        module.load(code)
        return {launch.kernel: module.get_function(launch.kernel) for launch in launches}

    try:
        functions = loaded(cubin)
    except driver.CUDADriverError:
        functions = loaded(otherwise())
    for launch in launches:
        if launch.shared_bytes > _SHARED_WITHOUT_ASKING:
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(functions[launch.kernel].ptr, limit, launch.shared_bytes)
    return functions


def _stream_of(given: Any) -> Any:
    if isinstance(given, cupy.cuda.Stream):
        return given
    address = given.__cuda_stream__()[1] if hasattr(given, "__cuda_stream__") else getattr(given, "cuda_stream", given)
    if type(address) is not int or address < 0:
        raise InputError(f"stream must be a CUDA stream or its address, not {given!r}")
    return cupy.cuda.Stream.from_external(_ForeignStream(address)) if address else cupy.cuda.Stream.null


def _tensor(array: Any, shape: tuple[int, ...], dtype: str) -> GpuTensor:
    return GpuTensor.at_address(array.data.ptr, shape, dtype, array)


class CudaQueue:
    """Its stream is CuPy's current one. CuPy's pool gives memory that is freed on a stream to that stream alone."""

    def __init__(self, index: int, stream: Any, callers: Any) -> None:
        """`callers` is the stream that was CuPy's current one, on which the caller's arrays may still be written."""
        self._index, self._stream, self._callers = index, stream, callers

    def view(self, name: str, value: Any) -> GpuTensor:
        if (index := value.__dlpack_device__()[1]) != self._index:
            raise InputError(f"{name} is on cuda:{index}, and this kernel on cuda:{self._index}")
        try:
            with self._callers:  # The array's library makes our stream wait for its current one.
                plain = value.detach() if is_torch(value) else value
                capsule = plain.__dlpack__(stream=self._stream.ptr or _LEGACY_STREAM)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be read through DLPack: {error}") from None
        return read_capsule(name, capsule)

    def give(self, tensor: GpuTensor, example: Any) -> Any:
        if is_torch(example):
            torch = sys.modules["torch"]
            return torch.from_dlpack(tensor.owner).view(getattr(torch, tensor.dtype))
        if isinstance(example, cupy.ndarray) or not hasattr(example, "__array_namespace__"):
            return tensor.owner.view(dtype_named(tensor.dtype))
        return example.__array_namespace__().from_dlpack(tensor.owner).view(dtype_named(tensor.dtype))

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        return _tensor(cupy.empty(shape, "int16" if dtype == "bfloat16" else dtype), shape, dtype)

    def upload(self, values: Array) -> GpuTensor:
        # The GPU reads pinned memory when its stream gets there, and by then the caller may have changed it.
        ours = values.flatten().view(np.uint8)
        return _tensor(cupy.asarray(ours), values.shape, values.dtype.name)

    def download(self, tensor: GpuTensor, values: Array) -> None:
        if tensor.nbytes:
            self._bytes(tensor).get(stream=self._stream, out=values.reshape(-1).view(np.uint8))

    def write(self, tensor: GpuTensor, values: Array) -> None:
        if values.nbytes:
            self._bytes(tensor)[: values.nbytes].set(values.flatten().view(np.uint8), stream=self._stream)

    def wait(self) -> None:
        self._stream.synchronize()

    def copy(self, tensor: GpuTensor) -> GpuTensor:
        copied = cupy.empty(tensor.nbytes, "uint8")
        if tensor.nbytes:
            copied.data.copy_from_device_async(self._bytes(tensor).data, tensor.nbytes, self._stream)
        self._stream.synchronize()
        return _tensor(copied, tensor.shape, tensor.dtype)

    def _bytes(self, tensor: GpuTensor) -> Any:
        memory = cupy.cuda.UnownedMemory(tensor.place[1], tensor.nbytes, tensor.owner, self._index)
        return cupy.ndarray((tensor.nbytes,), "uint8", cupy.cuda.MemoryPointer(memory, 0))

    def window(self, block: GpuTensor, start: int, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        return GpuTensor.at_address(block.place[1] + start, shape, dtype, block.owner)

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None:
        function((blocks,), (launch.threads,), tuple(arguments), shared_mem=launch.shared_bytes)

    def recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """As a CUDA graph."""
        self._stream.begin_capture()
        try:
            enqueue()
        finally:
            graph = self._stream.end_capture()
        return functools.partial(graph.launch, self._stream)

    def timer(self, launches: Sequence[ReadyLaunch]) -> Callable[[], float]:
        """The launches are replayed as a graph, or the gaps that Python leaves between them would be timed too."""
        return repeated_timer(functools.partial(self._timer, launches))

    def _timer(self, launches: Sequence[ReadyLaunch], repeats: int) -> Callable[[], float]:
        def repeatedly() -> None:
            for _ in range(repeats):
                for launch in launches:
                    self.launch(*launch)

        index, stream, replay = self._index, self._stream, self.recorded(repeatedly)
        start, end = cupy.cuda.Event(), cupy.cuda.Event()

        def seconds() -> float:
            with cupy.cuda.Device(index):
                replay()  # the warm-up, behind which the timed run waits ready
                start.record(stream)
                replay()
                end.record(stream)
                end.synchronize()
                return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

        return seconds
