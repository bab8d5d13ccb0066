"""Users' arrays in, plain NumPy arrays out, and back again."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import InputError

Array = NDArray[Any]
INT64 = np.dtype(np.int64)
NUMBERS = (int, float, np.integer, np.floating, np.bool_)
OF_NO_LIBRARY = (np.ndarray, np.generic, int, float)
"""Inputs that say nothing of what kind of array a result should be."""
_UINT64 = np.dtype(np.uint64)
_SHORT_LIST = 80  # below this, Python's lists are quicker than NumPy's calls
_SHORT_ARRAY = 8192  # below this, `argmax` is quicker than `max`, which takes a microsecond to start


def view_of(name: str, value: Any) -> Array:
    """The same memory, as a NumPy array."""
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):
            tensor = value.detach() if value.requires_grad else value
            halves = tensor.dtype is torch.bfloat16
            values: Array = tensor.view(torch.int16).numpy().view(dtype_named("bfloat16")) if halves else tensor.numpy()
            return values
        if isinstance(value, np.generic):
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            # NumPy's side of DLPack has no bfloat16.
            return np.asarray(value) if str(getattr(value, "dtype", "")) == "bfloat16" else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array in the CPU's memory: {error}") from None
    raise InputError(f"{name} must be a NumPy or DLPack array, not {type(value).__name__}")


def like(example: Any, result: Array) -> Any:
    """The result, as the kind of array that the example is. A kind with no `from_dlpack` gets NumPy's."""
    plain = result.dtype.kind in "fiub"  # not bfloat16
    torch = sys.modules.get("torch")
    if torch and isinstance(example, torch.Tensor):
        return torch.from_numpy(result) if plain else torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    if hasattr(example, "__array_namespace__"):
        namespace = example.__array_namespace__()
        return namespace.from_dlpack(result) if plain else namespace.asarray(result)
    convert = getattr(sys.modules.get(type(example).__module__.partition(".")[0]), "from_dlpack", None)
    return convert(result) if convert and plain else result


def like_first(inputs: Iterable[Any], result: Any) -> Any:
    """The result, like the first of the inputs that is not NumPy's. One in a device's memory stays as it is."""
    for value in inputs:
        if not isinstance(value, OF_NO_LIBRARY):
            return like(value, result) if isinstance(result, np.ndarray) else result
    return result


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    halves: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return halves


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dense(values: Array) -> bool:
    flags = values.flags
    return flags.c_contiguous and flags.aligned


def dense(values: Array) -> Array:
    return values if is_dense(values) else np.array(values, order="C")


def index_bound(indices: Array) -> int:
    """The least extent that holds all these int64 indices. With a negative one, no extent does."""
    flat = indices.ravel().view(_UINT64)  # negatives become huge
    if not flat.size:
        return 0
    return int(flat.item(flat.argmax()) if flat.size < _SHORT_ARRAY else flat.max()) + 1


def read_offsets(name: str, value: Any) -> array[int]:
    """A checked copy, which the caller's other threads cannot change under the kernel."""
    return copy_offsets(name, view_offsets(name, value))


def view_offsets(name: str, value: Any) -> Array:
    """The caller's own row of integers, whose values are not checked yet."""
    if type(value) is np.ndarray:
        values = value
    elif isinstance(value, (list, tuple)):
        try:
            values = np.asarray(value, None if value else np.int64)
        except ValueError:
            raise InputError(f"{name} must be a flat list of integers") from None
    else:
        values = view_of(name, value)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise InputError(f"{name} must be one row of integers, not {values.dtype} of shape {list(values.shape)}")
    return values


def copy_offsets(name: str, values: Array) -> array[int]:
    offsets = array("q", (values if values.dtype is INT64 else values.astype(INT64)).tobytes())
    if not 0 < len(offsets) < _SHORT_LIST or offsets[0] or (listed := offsets.tolist()) != sorted(listed):
        check_offsets(name, np.frombuffer(offsets, INT64))
    return offsets


def check_offsets(name: str, copy: Array) -> None:
    if not len(copy):
        raise InputError(f"{name} is empty: a batch of B segments has B + 1 offsets, so no segments is [0]")
    if copy.item(0):
        raise InputError(f"{name} must start at 0, not {copy[0]}")
    if at := (copy[1:] < copy[:-1]).tobytes().find(1) + 1:  # `any` takes a microsecond longer
        raise InputError(f"{name} must not decrease: {name}[{at}] is {copy[at]} after {copy[at - 1]}")
