"""A model's parameters: narrowed for the bundle, and widened again as its kernels take them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.mapping import mapping_of, release
from ragtune.runtime.memory import address_of, aligned_copy, allocate
from ragtune.runtime.steps import ModelTensor
from ragtune.runtime.tensor_file import TensorFile, bytes_of, lay_out

_WORTH_MAPPING = 1 << 20


class Parameters:
    """Raises ValueError or LookupError if the file does not hold what is `declared`. It may hold more."""

    def __init__(self, content: Array, declared: Mapping[str, ModelTensor]) -> None:
        self.content = content
        self._file, self._declared = TensorFile(content), declared
        for name, value in declared.items():
            values = self._file[name]
            fits = (values.dtype.name, values.shape) == (value.stored or value.dtype, value.sizes)
            if value.stored == "int8":
                fits = fits and len(value.sizes) == 2 and self._file[str(value.scales)].shape == value.sizes[:1]
            if not fits:
                raise ValueError(f"the parameter {name} is not what the graph says")

    def start_of(self, name: str) -> int:
        """The place of its first byte in the file."""
        return address_of(self._file[name]) - address_of(self.content)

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
            result *= self._file[value.scales][:, None]
        release(values)
        return result


def layout_of(declared: Mapping[str, ModelTensor]) -> tuple[bytes, list[str]]:
    """The header of these parameters' file, and their order in it."""
    return lay_out({name: (value.stored or value.dtype, value.sizes) for name, value in declared.items()})


def pack_parameters(parameters: Mapping[str, Array]) -> bytes:
    header, order = lay_out({name: (values.dtype.name, values.shape) for name, values in parameters.items()})
    return b"".join([header, *(bytes_of(parameters[name]).data for name in order)])
