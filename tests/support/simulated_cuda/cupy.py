"""As much of CuPy as ragtune uses, on a simulated GPU: g++ compiles the CUDA source against device.h.

It checks results and the use of the interface. It is not CuPy, and its times mean nothing. Like a host without a CUDA
toolkit, it has nothing that makes CuPy compile, such as `RawModule` or `ndarray.copy`.
"""

import ctypes
import re
import subprocess
import tempfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PROPERTIES = {"name": b"simulated GPU", "major": 9, "minor": 0, "maxThreadsPerBlock": 1024}
PROPERTIES |= {"sharedMemPerBlockOptin": 227 << 10, "totalGlobalMem": 8 << 30}
_MOST_SHARED = 8
log = []
"""What was asked of the device, as (what, stream address)."""
loaded = weakref.WeakSet()
"""The modules that are on the device."""
uploads = []
"""The memory that the device was last given to read, as it would later if that were pinned."""
_streams, _faults = [], []


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


def _use(what, stream=None):
    """A fault poisons the context for good, as on a real GPU."""
    stream = stream or _current()
    if _faults:
        raise CUDARuntimeError(_faults[0])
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


def _instruction(found):
    """Inline PTX as a call of the function of that name, with the operands in the order of the instruction's text."""
    text = "".join(re.findall(r'"([^"]*)"', found[1]))
    operands = re.findall(r'"[=+]?[rfh]"\(((?:[^()]|\([^()]*\))*)\)', found[2])
    name = text.split()[0].replace(".", "_")
    return f"{name}({', '.join(operands[int(number)] for number in re.findall('%([0-9]+)', text))});"


class Module:
    def load(self, cubin):
        """What this module's `nvrtc` gives for machine code is the source."""
        if cubin.startswith(b"\x7fELF"):
            raise CUDADriverError("CUDA_ERROR_NO_BINARY_FOR_GPU: the simulator runs no machine code")
        loaded.add(self)
        code = cubin.decode()
        code = re.sub(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', _instruction, code, flags=re.DOTALL)
        code = re.sub(r"extern __shared__ .* (\w+)\[\];", r"uint* \1 = (uint*)shared_memory;", code)
        self._parameters = {}
        for most, name, listed in re.findall(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(([^)]*)\)", code):
            kinds = [each.rpartition(" ")[0].replace("__restrict__", "") for each in listed.split(", ")]
            self._parameters[name] = int(most), [8 if "*" in kind else 4 for kind in kinds]
            arguments = ", ".join(f"({kind})given[{number}]" for number, kind in enumerate(kinds))
            code += f"""extern "C" const char* run_{name}(long long* values, unsigned* shape) {{
                static long long* given;
                given = values;
                return launch([] {{ {name}({arguments}); }}, shape[0], shape[1], shape[2]);
            }}\n"""
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O0", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-w"]
            flags += [f"-D__CUDA_ARCH__={PROPERTIES['major']}{PROPERTIES['minor']}0", "-shared", "-fPIC"]
            command = ["g++", *flags, "-include", Path(__file__).with_name("device.h"), "-xc++", "-", "-o", "k.so"]
            done = subprocess.run(command, input=code, text=True, cwd=folder, capture_output=True)
            if done.returncode:
                raise CUDADriverError(done.stderr[:2000])
            self.library = ctypes.CDLL(f"{folder}/k.so")

    def get_function(self, name):
        return Function(self, self.library[f"run_{name}"], *self._parameters[name])


class Function:
    def __init__(self, module, function, most_threads, sizes):
        self.module, self.ptr = module, {_MOST_SHARED: 48 << 10}
        self._function, self._most_threads, self._sizes = function, most_threads, sizes
        function.restype = ctypes.c_char_p

    def __call__(self, grid, block, args, *, shared_mem=0):
        _use("launch")
        assert [each.itemsize for each in args] == self._sizes
        if not (grid[0] and block[0] <= self._most_threads and shared_mem <= self.ptr[_MOST_SHARED]):
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        values, shape = (ctypes.c_int64 * len(args))(*args), (ctypes.c_uint * 3)(*grid, *block, shared_mem)

        def run():
            if fault := self._function(values, shape):
                _faults.append(fault.decode())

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
