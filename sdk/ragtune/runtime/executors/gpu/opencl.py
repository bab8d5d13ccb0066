"""An OpenCL device, through pyopencl."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from ragtune.errors import BundleError, InputError, RagtuneError
from ragtune.runtime.arrays import Array, dtype_named
from ragtune.runtime.executors.gpu.device import ITEM_BYTES, Facts, GpuTensor, ReadyLaunch
from ragtune.runtime.executors.gpu.plan import GpuImage, Launch

_SETTING_ARGUMENTS = threading.Lock()
"""An OpenCL kernel holds its arguments until it is enqueued."""


def open_device(index: int) -> OpenclDevice:
    """Devices are numbered over all platforms, GPUs first."""
    devices = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    if not devices:
        raise InputError("there is no opencl device here: install your GPU's OpenCL driver, or PoCL to run on the CPU")
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    if index >= len(devices):
        listed = ", ".join(f"opencl:{number} is {device.name.strip()}" for number, device in enumerate(devices))
        raise InputError(f"there is no opencl:{index}: {listed}")
    return OpenclDevice(index, devices[index])


class OpenclDevice:
    def __init__(self, index: int, device: Any) -> None:
        self._index, self._device = index, device
        isa = "opencl-cpu" if device.type & cl.device_type.CPU else "opencl-gpu"
        threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
        sizes = device.local_mem_size, device.global_mem_size, device.max_compute_units
        self.facts = Facts(device.name.strip(), isa, threads, *sizes)
        self.stream = cl.CommandQueue(cl.Context([device]), properties=cl.command_queue_properties.PROFILING_ENABLE)

    def new_stream(self) -> Any:
        return cl.CommandQueue(self.stream.context, properties=self.stream.properties)

    def holds(self, value: Any) -> bool:
        return isinstance(value, pyopencl.array.Array)

    def load(self, image: GpuImage) -> Mapping[str, Any]:
        """OpenCL has no portable machine code: the driver compiles the source."""
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self.stream.context, image.source).build(cache_dir=False)
            functions = {launch.kernel: cl.Kernel(program, launch.kernel) for launch in image.plan.launches}
        except cl.Error as error:
            raise BundleError(f"the bundle's source does not compile for {self.facts.name}: {error}") from None
        for launch in image.plan.launches:
            most = functions[launch.kernel].get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
            if most < launch.threads:
                raise BundleError(f"{self.facts.name} runs {most} threads of {launch.kernel}, not {launch.threads}")
        return functions

    @contextlib.contextmanager
    def queue(self, stream: Any = None, example: Any = None) -> Iterator[OpenclQueue]:
        chosen = stream if stream is not None else getattr(example, "queue", None) or self.stream
        if not isinstance(chosen, cl.CommandQueue) or chosen.context != self.stream.context:
            raise InputError("arrays and streams must belong to the OpenCL context of `kernel.stream`")
        if chosen.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise InputError("stream must be a command queue that runs in order")
        try:
            yield OpenclQueue(chosen)
            chosen.flush()
        except cl.Error as error:
            raise RagtuneError(f"opencl:{self._index} failed: {error}") from None


def _tensor(buffer: Any, shape: tuple[int, ...], dtype: str) -> GpuTensor:
    return GpuTensor(buffer, shape, dtype, (buffer.int_ptr, 0), buffer)


class OpenclQueue:
    """OpenCL frees a buffer only after the work that uses it."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def view(self, name: str, value: Any) -> GpuTensor:
        if value.context != self._queue.context:
            raise InputError(f"{name} must belong to the OpenCL context of `kernel.stream`")
        if not value.size:
            return GpuTensor(None, value.shape, value.dtype.name, (0, 0), value)
        if not value.flags.c_contiguous or value.offset:
            raise InputError(f"{name} must be contiguous and start its buffer, since arrays on a GPU are never copied")
        if value.events:
            cl.enqueue_barrier(self._queue, value.events)
        return _tensor(value.base_data, value.shape, value.dtype.name)

    def give(self, tensor: GpuTensor, example: Any) -> Any:
        done = [cl.enqueue_marker(self._queue)]
        return pyopencl.array.Array(
            self._queue, tensor.shape, dtype_named(tensor.dtype), data=tensor.handle, events=done
        )

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        size = max(math.prod(shape) * ITEM_BYTES[dtype], 1)
        if size > (most := self._queue.device.max_mem_alloc_size):
            raise RagtuneError(f"this call needs {size:,} bytes at once, and the device gives at most {most:,}")
        return _tensor(cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size), shape, dtype)

    def upload(self, values: Array) -> GpuTensor:
        if not values.size:
            return self.allocate(values.shape, values.dtype.name)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffer = cl.Buffer(self._queue.context, flags, hostbuf=values.reshape(-1).view(np.uint8))
        return _tensor(buffer, values.shape, values.dtype.name)

    def download(self, tensor: GpuTensor, values: Array) -> None:
        if tensor.nbytes:
            cl.enqueue_copy(self._queue, values.reshape(-1).view(np.uint8), tensor.handle)

    def write(self, tensor: GpuTensor, values: Array) -> None:
        if values.nbytes:
            cl.enqueue_copy(self._queue, tensor.handle, values.reshape(-1).view(np.uint8))

    def wait(self) -> None:
        self._queue.finish()

    def copy(self, tensor: GpuTensor) -> GpuTensor:
        copied = self.allocate(tensor.shape, tensor.dtype)
        if tensor.nbytes:
            cl.enqueue_copy(self._queue, copied.handle, tensor.handle, byte_count=tensor.nbytes).wait()
        return copied

    def window(self, block: GpuTensor, start: int, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        region = block.handle.get_sub_region(start, block.nbytes - start)
        return GpuTensor(region, shape, dtype, (block.place[0], start), block.owner)

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None:
        self._event_of(function, launch, blocks, arguments)

    def _event_of(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> Any:
        """Makes the launch."""
        with _SETTING_ARGUMENTS:
            function.set_args(*arguments)
            return cl.enqueue_nd_range_kernel(self._queue, function, (blocks * launch.threads,), (launch.threads,))

    def recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def timer(self, launches: Sequence[ReadyLaunch]) -> Callable[[], float]:
        """From the first kernel's start to the last one's end. They are held back until all are enqueued."""

        def seconds() -> float:
            for launch in launches:  # the warm-up
                self.launch(*launch)
            gate = cl.UserEvent(self._queue.context)
            cl.enqueue_barrier(self._queue, [gate])
            try:
                events = [self._event_of(*launch) for launch in launches]
            finally:
                gate.set_status(cl.command_execution_status.COMPLETE)
            self._queue.finish()
            return float(events[-1].profile.end - events[0].profile.start) / 1e9

        return seconds
