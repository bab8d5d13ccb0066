"""The device `cuda:interpreter`: a CUDA library's source, run on the CPU by Triton's interpreter.

It shows what the source computes, a block at a time. It does not run the machine code, and its times mean nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import importlib
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime.arrays import Array, dtype_named
from ragtune.runtime.executors.gpu.device import ITEM_BYTES, Facts, GpuTensor, ReadyLaunch
from ragtune.runtime.executors.gpu.plan import GpuImage, Launch
from ragtune.runtime.executors.gpu.triton_source import functions_in, triton_library
from ragtune.runtime.target import EMULATED

tl = triton_library().language
interpreter: Any = importlib.import_module("triton.runtime.interpreter")

_RUNNING = threading.Lock()
"""The interpreter rewires Triton's language while it runs."""
_BFLOAT16 = dtype_named("bfloat16")
_TF32_BITS = np.uint32(0xFFFF_E000)
_ALIGNED = 256


def open_device(index: int) -> Interpreter:
    return Interpreter()


class Interpreter:
    """It has an H100's limits, but so few multiprocessors that persistent blocks take several pieces."""

    stream = None

    def __init__(self) -> None:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.facts = Facts(f"{EMULATED}Triton interpreter", "sm_90", 1024, 227 << 10, memory, processors=3)

    def new_stream(self) -> None:
        return None

    def holds(self, value: Any) -> bool:
        return False

    def load(self, image: GpuImage) -> Mapping[str, Any]:
        if image.cubin:
            raise BundleError("this library is CUDA C++ from an earlier release, which only a GPU runs")
        functions = functions_in(image.source)
        functions["core"] = tl.core  # The interpreter rewires the modules that a kernel can see.
        functions["range"] = _range
        return {launch.kernel: _Function(functions[launch.kernel]) for launch in image.plan.launches}

    @contextlib.contextmanager
    def queue(self, stream: Any = None, example: Any = None) -> Iterator[HostQueue]:
        if stream is not None:
            raise InputError("the interpreter has no streams")
        yield HostQueue()


class _Function:
    def __init__(self, function: Any) -> None:
        self._types = list(function.fn.__annotations__.values())
        self._interpreted = interpreter.InterpretedFunction(function.fn)

    def __call__(self, blocks: int, arguments: Sequence[Any]) -> None:
        """The last arguments are for the machine code alone."""
        pairs = zip(arguments, self._types, strict=False)
        given = [tl.tensor(interpreter.TensorHandle(np.array([value]), kind), kind) for value, kind in pairs]
        with _RUNNING, _as_on_a_gpu(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            self._interpreted.run(*given, grid=(blocks,), warmup=False)


def _range(*ends: Any) -> range:
    """Triton 3.6 turns a scalar into a Python number in a way that NumPy no longer allows."""
    return range(*(each.handle.data.item() if isinstance(each, tl.tensor) else each for each in ends))


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar not in (tl.bfloat16, tl.float16):
        return handle
    values = handle.data.view(_BFLOAT16) if handle.dtype.scalar == tl.bfloat16 else handle.data
    return interpreter.TensorHandle(values.astype(np.float32), tl.float32)


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Left alone, the interpreter multiplies a bfloat16's bits as an integer, truncates to that type, takes TF32 for
    float32, and gives a comparison the type of its operands.
    """
    builder = interpreter.interpreter_builder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def typed_binary(*operands: Any) -> Any:
        result = binary(*operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def rounding_cast(source: Any, kind: Any) -> Any:
        if kind.scalar != tl.bfloat16:
            return cast(_widened(source), kind)
        return interpreter.TensorHandle(_widened(source).data.astype(_BFLOAT16).view(np.uint16), tl.bfloat16)

    def widening_dot(a: Any, b: Any, sums: Any, precision: Any, *others: Any) -> Any:
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (dataclasses.replace(x, data=(x.data.view(np.uint32) & _TF32_BITS).view(np.float32)) for x in (a, b))
        return dot(_widened(a), _widened(b), sums, precision, *others)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        """For Triton's own functions, such as `tl.sum`. Its switch for those would stop this process compiling."""
        if function.fn not in interpreter.InterpretedFunction.rewritten_fn:
            interpreter.InterpretedFunction(function.fn).rewrite()
        return interpreter.InterpretedFunction.rewritten_fn[function.fn](*arguments, **options)

    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    mended = {"cast_impl": rounding_cast, "create_dot": widening_dot, "binary_op": typed_binary, "options": options}
    with (
        mock.patch.multiple(builder, **mended),
        mock.patch.object(triton_library().JITFunction, "__call__", call),
    ):
        yield


def _bytes(tensor: GpuTensor) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.place[1])), np.uint8)


class HostQueue:
    """Its memory is the CPU's, and each step is done at once."""

    def view(self, name: str, value: Any) -> GpuTensor:
        raise InputError(f"{name} must be in the CPU's memory")

    def give(self, tensor: GpuTensor, example: Any) -> Any:
        raise InputError("the interpreter gives only arrays in the CPU's memory")

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        """It is full of NaNs, so that reading what was never written shows."""
        block = np.full(math.prod(shape) * ITEM_BYTES[dtype] + _ALIGNED, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % _ALIGNED
        return GpuTensor.at_address(address, shape, dtype, block)

    def upload(self, values: Array) -> GpuTensor:
        tensor = self.allocate(values.shape, values.dtype.name)
        self.write(tensor, values)
        return tensor

    def write(self, tensor: GpuTensor, values: Array) -> None:
        _bytes(tensor)[: values.nbytes] = values.reshape(-1).view(np.uint8)

    def download(self, tensor: GpuTensor, values: Array) -> None:
        values.reshape(-1).view(np.uint8)[:] = _bytes(tensor)

    def wait(self) -> None:
        return None

    def copy(self, tensor: GpuTensor) -> GpuTensor:
        copied = self.allocate(tensor.shape, tensor.dtype)
        self.write(copied, _bytes(tensor))
        return copied

    def window(self, block: GpuTensor, start: int, shape: tuple[int, ...], dtype: str) -> GpuTensor:
        return GpuTensor.at_address(block.place[1] + start, shape, dtype, block.owner)

    def launch(self, function: Any, launch: Launch, blocks: int, arguments: Sequence[Any]) -> None:
        function(blocks, arguments)

    def recorded(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def timer(self, launches: Sequence[ReadyLaunch]) -> Callable[[], float]:
        def seconds() -> float:
            start = time.perf_counter()
            for launch in launches:
                self.launch(*launch)
            return time.perf_counter() - start

        return seconds
