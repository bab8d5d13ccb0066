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
_INT64 = np.dtype(np.int64)
_SHORT_LIST = 128  # below this, Python's lists are quicker than NumPy's calls


def view_of(name: str, value: Any) -> Array:
    """The same memory, as a NumPy array."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{name} must be a NumPy or DLPack array, not {type(value).__name__}")
    try:
        if is_torch(value):
            return _from_torch(value.detach() if value.requires_grad else value)
        # NumPy's side of DLPack has no bfloat16.
        return np.asarray(value) if str(getattr(value, "dtype", "")) == "bfloat16" else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array in the CPU's memory: {error}") from None


def like(example: Any, result: Array) -> Any:
    """The result, as the kind of array that the example is. A kind with no `from_dlpack` gets NumPy's."""
    plain = result.dtype.kind in "fiub"  # not bfloat16
    if is_torch(example):
        torch = sys.modules["torch"]
        return torch.from_numpy(result) if plain else torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    if hasattr(example, "__array_namespace__"):
        namespace = example.__array_namespace__()
        return namespace.from_dlpack(result) if plain else namespace.asarray(result)
    convert = getattr(sys.modules.get(type(example).__module__.partition(".")[0]), "from_dlpack", None)
    return convert(result) if convert and plain else result


def like_first(inputs: Iterable[Any], result: Any) -> Any:
    """The result, like the first of the inputs that is not NumPy's. One in a device's memory stays as it is."""
    for value in inputs:
        if not isinstance(value, np.ndarray | np.generic):
            return like(value, result) if isinstance(result, np.ndarray) else result
    return result


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    halves: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return halves


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    halves = tensor.dtype is torch.bfloat16
    values: Array = (tensor.view(torch.int16) if halves else tensor).numpy()
    return values.view(dtype_named("bfloat16")) if halves else values


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dense(values: Array) -> bool:
    flags = values.flags
    return flags.c_contiguous and flags.aligned


def dense(values: Array) -> Array:
    return values if is_dense(values) else np.array(values, order="C")


def read_offsets(name: str, value: Any) -> array[int]:
    """A checked copy, which the caller's other threads cannot change under the kernel."""
    if isinstance(value, (list, tuple)):
        try:
            value = np.asarray(value, None if value else np.int64)
        except ValueError:
            raise InputError(f"{name} must be a flat list of integers") from None
    values = view_of(name, value)
    if values.ndim != 1 or values.dtype.kind not in "iu":
        raise InputError(f"{name} must be one row of integers, not {values.dtype} of shape {list(values.shape)}")
    offsets = array("q", (values if values.dtype is _INT64 else values.astype(_INT64)).tobytes())
    if not offsets:
        raise InputError(f"{name} is empty: a batch of B segments has B + 1 offsets, so no segments is [0]")
    if offsets[0] != 0:
        raise InputError(f"{name} must start at 0, not {offsets[0]}")
    if len(offsets) > _SHORT_LIST or (listed := offsets.tolist()) != sorted(listed):
        copy = np.frombuffer(offsets, np.int64)
        falls = copy[1:] < copy[:-1]
        if falls.any():
            at = int(falls.argmax()) + 1
            raise InputError(f"{name} must not decrease: {name}[{at}] is {offsets[at]} after {offsets[at - 1]}")
    return offsets
