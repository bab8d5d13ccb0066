"""A model's parameters: narrowed for the bundle, and widened again as its kernels take them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.mapping import mapping_of, release
from ragtune.runtime.memory import aligned_copy, allocate
from ragtune.runtime.steps import SCALED_COLUMNS, ModelTensor
from ragtune.runtime.tensor_file import TensorFile, bytes_of, lay_out

_WORTH_MAPPING = 1 << 20


class Parameters:
    """Raises ValueError or LookupError if the file does not hold what is `declared`. It may hold more."""

    def __init__(self, content: Array, declared: Mapping[str, ModelTensor]) -> None:
        self._file, self._declared = TensorFile(content), declared
        for name, value in declared.items():
            values = self._file[name]
            fits = (values.dtype.name, values.shape) == (value.stored or value.dtype, value.sizes)
            if value.stored == "int8":
                rows, columns = value.sizes
                fits = fits and self._file[str(value.scales)].shape == (rows, -(-columns // SCALED_COLUMNS))
            if not fits:
                raise ValueError(f"the parameter {name} is not what the graph says")

    def to_keep(self, name: str) -> Array:
        """A large one stays in its file: only the rows that are read take memory, and processes share those."""
        values = self._file[name]
        in_place = values.nbytes >= _WORTH_MAPPING and values.flags.aligned and mapping_of(values)
        return values if in_place and not self._declared[name].stored else self.copy(name)

    def copy(self, name: str) -> Array:
        value, values = self._declared[name], self._file[name]
        if not value.stored:
            result = aligned_copy(values)
        else:
            result = allocate(value.sizes, np.dtype(np.float32))
            result[...] = values
        if value.scales:
            for number, scales in enumerate(self._file[value.scales].T):
                result[:, number * SCALED_COLUMNS :][:, :SCALED_COLUMNS] *= scales[:, None]
        release(values)
        return result


def as_int8(matrix: Array) -> tuple[Array, Array]:
    """The integers, and their scales."""
    parts = np.split(matrix.astype(np.float32, copy=False), range(SCALED_COLUMNS, matrix.shape[1], SCALED_COLUMNS), 1)
    scales = [np.maximum(np.abs(part).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny) for part in parts]
    rounded = [np.rint(part / scale).astype(np.int8) for part, scale in zip(parts, scales, strict=True)]
    return np.hstack(rounded), np.hstack(scales)


def layout_of(declared: Mapping[str, ModelTensor]) -> tuple[bytes, list[str]]:
    """The header of these parameters' file, and their order in it."""
    return lay_out({name: (value.stored or value.dtype, value.sizes) for name, value in declared.items()})


def pack_parameters(parameters: Mapping[str, Array]) -> bytes:
    header, order = lay_out({name: (values.dtype.name, values.shape) for name, values in parameters.items()})
    return b"".join([header, *(bytes_of(parameters[name]).data for name in order)])
