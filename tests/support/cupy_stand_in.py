"""As much of CuPy as ragtune uses. It runs a kernel whose source it has been shown in Triton's interpreter.

It checks the use of the interface, and that a launch has the arguments that the kernel's PTX takes. It is not CuPy.
Like a host without a CUDA toolkit, it has nothing that makes CuPy compile, such as `RawModule` or `ndarray.copy`.
"""

import ctypes
import re
import time
import weakref
from types import SimpleNamespace

import numpy as np

from ragtune.runtime.executors.gpu.interpreter import Interpreter

PROPERTIES = {"name": b"stand-in", "major": 9, "minor": 0, "maxThreadsPerBlock": 1024}
PROPERTIES |= {"sharedMemPerBlockOptin": 227 << 10, "totalGlobalMem": 8 << 30, "multiProcessorCount": 2}
_MOST_SHARED = 8
log = []
"""What was asked of the device, as (what, stream address)."""
loaded = weakref.WeakSet()
"""The modules that are on the device."""
uploads = []
"""The memory that the device was last given to read, as it would later if that were pinned."""
refused = []
"""Machine code that the driver does not take."""
_streams, _known = [], {}


def show(image):
    for name, compiled in image.compiled.items():
        _known[compiled.cubin] = _known[compiled.ptx.encode()] = image, name


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


def _use(what, stream=None):
    stream = stream or _current()
    if stream.captured is not None and what != "launch":
        raise CUDARuntimeError(f"{what} is not allowed while a stream is captured")
    log.append((what, stream.ptr))


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.captured = 0 if null else id(self), None

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *exception):
        _streams.pop()

    def synchronize(self):
        _use("wait", self)

    def is_capturing(self):
        return self.captured is not None

    def begin_capture(self):
        assert self.ptr, "the null stream cannot be captured"
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return Graph(captured)


Stream.null = Stream(null=True)


def _current():
    return _streams[-1] if _streams else Stream.null


class Graph:
    def __init__(self, launches):
        self._launches = launches

    def launch(self, stream=None):
        _use("graph", stream)
        for launch in self._launches:
            launch()


class Event:
    def record(self, stream=None):
        self._at = time.perf_counter()

    def synchronize(self):
        _use("wait")


class Device:
    def __init__(self, device=None):
        assert device == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


class Pointer:
    def __init__(self, ptr, mem=None):
        self.ptr, self.mem = ptr, mem

    def copy_from_device_async(self, src, size, stream=None):
        _use("copy", stream)
        ctypes.memmove(self.ptr, src.ptr, size)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if memptr is None:
            _use("allocate")
            block = np.full(size + 256, 0xFF, np.uint8)
            raw = block[-block.ctypes.data % 256 :][:size]
        else:
            raw = np.frombuffer((ctypes.c_char * size).from_address(memptr.ptr), np.uint8)
        self._values, self._memory = raw.view(dtype).reshape(shape), memptr

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    data = property(lambda self: Pointer(self._values.ctypes.data))

    def _like(self, values):
        array = object.__new__(ndarray)
        array._values, array._memory = values, self._memory
        return array

    def view(self, dtype):
        return self._like(self._values.view(dtype))

    def __getitem__(self, key):
        return self._like(self._values[key])

    def get(self, stream=None, out=None):
        _use("download", stream)
        out = np.empty_like(self._values) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._values
        return out

    def set(self, arr, stream=None):
        _use("upload", stream)
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        self._values[...] = arr

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        assert stream, "DLPack has no stream 0"
        log.append(("export", stream))
        if stream != (_current().ptr or 1):
            log.append((f"wait for {_current().ptr}", stream))
        if self.dtype.name != "bfloat16":
            return self._values.__dlpack__()
        capsule = self._values.view(np.int16).__dlpack__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(address + 20).value = 4  # kDLBfloat
        return capsule


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(values):
    array = ndarray(values.shape, values.dtype)
    _use("upload")
    uploads[:] = [*uploads[-7:], values]
    array._values[...] = values
    return array


class Module:
    def load(self, code):
        """What this module's `nvrtc` gives for machine code is the source."""
        if code in refused:
            raise CUDADriverError("CUDA_ERROR_NO_BINARY_FOR_GPU")
        loaded.add(self)
        self.code = code

    def get_function(self, name):
        if name.encode() not in self.code:
            raise CUDADriverError("CUDA_ERROR_NOT_FOUND")
        return Function(self, name)


class Function:
    """One that it has not been shown does nothing."""

    def __init__(self, module, name):
        self.module, self.ptr, self._run = module, {_MOST_SHARED: 48 << 10}, None
        if module.code in _known:
            image, _ = _known[module.code]
            self._run, ptx = Interpreter().load(image)[name], image.compiled[name].ptx
            self._sizes = [int(bits) // 8 for bits in re.findall(rf"\.param \.u(\d+) [^,]*?{name}_param_\d+", ptx)]

    def __call__(self, grid, block, args, *, shared_mem=0):
        _use("launch")
        if not (grid[0] and block[0] <= 1024 and shared_mem <= self.ptr[_MOST_SHARED]):
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        if self._run is None:
            return
        assert [each.itemsize for each in args] == self._sizes

        def run():
            self._run(grid[0], args)

        run() if _current().captured is None else _current().captured.append(run)


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Graph=Graph,
    Stream=Stream,
    Module=Module,
    MemoryPointer=lambda mem, offset: Pointer(mem.ptr + offset, mem),
    UnownedMemory=lambda ptr, size, owner, device_id=-1: SimpleNamespace(ptr=ptr, owner=owner),
    get_current_stream=_current,
    get_elapsed_time=lambda start_event, end_event: (end_event._at - start_event._at) * 1e3,
    nvrtc=SimpleNamespace(
        createProgram=lambda src, name, headers, include_names: src,
        compileProgram=lambda prog, options: None,
        getCUBIN=str.encode,
        destroyProgram=lambda prog: None,
    ),
    driver=SimpleNamespace(
        CUDADriverError=CUDADriverError,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MOST_SHARED,
        funcSetAttribute=dict.__setitem__,
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError, getDeviceCount=lambda: 1, getDeviceProperties=lambda device: PROPERTIES
    ),
)
