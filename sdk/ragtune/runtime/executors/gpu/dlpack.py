"""Reading a DLPack capsule. No array library reads every other's bfloat16, so the description is read here."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.executors.gpu.device import GpuTensor

CUDA_DEVICE_TYPES = (2, 13)
"""Plain and managed memory."""
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Description(ctypes.Structure):
    """`DLTensor`, with which a capsule's `DLManagedTensor` starts."""

    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


def read_capsule(name: str, capsule: Any) -> GpuTensor:
    """The handle is the address. The capsule is left unconsumed, so it releases the array when it is dropped."""
    found = _Description.from_address(_pointer_in(capsule, b"dltensor"))
    shape = tuple(found.shape[: found.ndim])
    if found.strides and math.prod(shape):
        steps = zip(shape, found.strides[: found.ndim], strict=True)
        if any(size > 1 and step != math.prod(shape[axis + 1 :]) for axis, (size, step) in enumerate(steps)):
            raise InputError(f"{name} must be contiguous, since arrays on a GPU are never copied")
    address = (found.data or 0) + found.byte_offset
    dtype = f"{_TYPE_CODES.get(found.code, 'type')}{found.bits}".replace("bool8", "bool")
    return GpuTensor.at_address(address, shape, dtype, capsule)
