"""An exported library, called through its header's functions by ctypes, with the keyword arguments of Python's call."""

import ctypes
import subprocess
from contextlib import closing
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

import numpy as np

BAD_ARGUMENT, BAD_WEIGHTS, UNSUPPORTED_CPU, OUT_OF_MEMORY = 1, 2, 3, 4
STRICT = "-O1 -Wall -Wextra -Werror -pedantic"


class Buffer(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("bytes", c_size_t))


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def open_library(folder, weights=None, threads=0):
    """A context that gives a `Handle`."""
    library, handle = ctypes.CDLL(str(folder / "libragtune_bundle.so")), c_void_p()
    library.ragtune_open.argtypes = c_char_p, c_int, POINTER(c_void_p), c_char_p
    library.ragtune_bind.argtypes = c_void_p, POINTER(Buffer), c_size_t, POINTER(c_void_p), c_char_p
    library.ragtune_output_bytes.argtypes = c_void_p, POINTER(Buffer), c_size_t, c_char_p, POINTER(c_size_t), c_char_p
    library.ragtune_call.argtypes = c_void_p, POINTER(Buffer), c_size_t, POINTER(Buffer), c_size_t, c_char_p
    library.ragtune_device_class.restype = c_char_p
    _checked(library.ragtune_open, weights and bytes(weights), threads, byref(handle))
    return closing(Handle(library, handle))


def _checked(function, *arguments):
    error = ctypes.create_string_buffer(512)
    if status := function(*arguments, error):
        raise Failure(status, error.value.decode())


class _Buffers:
    """A value is an array, a list of int64, one int64, or (address, bytes)."""

    def __init__(self, values):
        self.kept = {
            name: each if isinstance(each, tuple) else np.asarray(each, order="C") for name, each in values.items()
        }
        places = [each if isinstance(each, tuple) else (each.ctypes.data, each.nbytes) for each in self.kept.values()]
        listed = [Buffer(name.encode(), *place) for name, place in zip(values, places, strict=True)]
        self.pair = (Buffer * len(listed))(*listed), len(listed)


class Handle:
    def __init__(self, library, pointer):
        self.library, self.pointer = library, pointer
        self.device_class = (library.ragtune_device_class(pointer) or b"").decode()
        self.threads = library.ragtune_threads(pointer)

    def close(self):
        self.library.ragtune_close(self.pointer)

    def bind(self, inputs):
        given, bound = _Buffers(inputs), c_void_p()
        _checked(self.library.ragtune_bind, self.pointer, *given.pair, byref(bound))
        return closing(Handle(self.library, bound))

    def output_bytes(self, inputs, name):
        given, size = _Buffers(inputs), c_size_t()
        _checked(self.library.ragtune_output_bytes, self.pointer, *given.pair, name.encode(), byref(size))
        return size.value

    def call(self, inputs, outputs):
        given, wanted = _Buffers(inputs), _Buffers(outputs)
        _checked(self.library.ragtune_call, self.pointer, *given.pair, *wanted.pair)

    def results(self, inputs, names, fill=0xA5):
        """The bytes of each. It fails if the call writes past what the library says that a result takes."""
        sizes = [self.output_bytes(inputs, name) for name in names]
        outputs = {name: np.full(size + 64, fill, np.uint8) for name, size in zip(names, sizes, strict=True)}
        self.call(inputs, outputs)
        assert all((each[-64:] == fill).all() for each in outputs.values())
        return [each[:-64].tobytes() for each in outputs.values()]


def run(*command, **options):
    """Its output. It must succeed, and write nothing to standard error."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def run_example(folder):
    run("make", "-s", f"CFLAGS=-std=c99 {STRICT}", cwd=folder, env={"PATH": "/usr/bin:/bin"})
    return run(folder / "example", env={})
