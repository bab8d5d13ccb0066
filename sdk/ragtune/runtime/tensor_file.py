"""The safetensors format, read in place and written a tensor at a time. Its own library takes only whole copies."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from ragtune.runtime.arrays import Array

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype(np.int64),
    "I8": np.dtype(np.int8),
}
ALIGNMENT = 64
_CODES = {dtype.name: code for code, dtype in DTYPES.items()}
_MOST_HEADER_BYTES = 100 << 20


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_HEADER = TypeAdapter(dict[str, _Entry])


class TensorFile:
    """Tensors as views of a file's bytes. Raises ValueError if those are damaged."""

    def __init__(self, content: Array) -> None:
        size = int.from_bytes(content[:8].tobytes(), "little")
        if size > min(len(content) - 8, _MOST_HEADER_BYTES):
            raise ValueError("its header is cut off")
        fields = json.loads(content[8 : 8 + size].tobytes())
        if isinstance(fields, dict):
            fields.pop("__metadata__", None)
        self.entries, self._data = _HEADER.validate_python(fields), content[8 + size :]
        for name, entry in self.entries.items():
            start, stop = entry.data_offsets
            if stop > len(self._data):
                raise ValueError(f"it ends before {name} does")
            if entry.dtype in DTYPES and stop - start != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
                raise ValueError(f"{name} does not have the size of its shape")

    def __getitem__(self, name: str) -> Array:
        entry = self.entries[name]
        return self._data[slice(*entry.data_offsets)].view(DTYPES[entry.dtype]).reshape(entry.shape)


def lay_out(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> tuple[bytes, list[str]]:
    """From each tensor's dtype and shape: a file's header, and the order in which their bytes follow it.

    The format allows no gaps, so those that keep the next one aligned come first.
    """
    sizes = {name: math.prod(shape) * DTYPES[_CODES[dtype]].itemsize for name, (dtype, shape) in tensors.items()}
    order = sorted(sizes, key=lambda name: (-math.gcd(sizes[name], ALIGNMENT), name))
    fields, start = {}, 0
    for name in order:
        dtype, shape = tensors[name]
        fields[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, start + sizes[name]]}
        start += sizes[name]
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    return len(header).to_bytes(8, "little") + header, order


def bytes_of(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
