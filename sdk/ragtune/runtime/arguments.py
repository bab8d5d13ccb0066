"""Checks of a call's arguments against the signature. Native code trusts what passes here."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array, read_offsets, view_of
from ragtune.runtime.manifest import Argument, Signature


class Batch:
    """The offsets of one call."""

    __slots__ = ("offsets", "segments")

    def __init__(self, signature: Signature, given: Mapping[str, Any]) -> None:
        self.offsets: dict[str, array[int]] = {name: read_offsets(name, given[name]) for name in signature.offsets}
        first = signature.offsets[0]
        self.segments = len(self.offsets[first]) - 1
        for name, offsets in self.offsets.items():
            if len(offsets) != self.segments + 1:
                raise InputError(f"{name} has {len(offsets) - 1} segments, but {first} has {self.segments}")
        if signature.segments not in (None, self.segments):
            raise InputError(f"{first} has {self.segments} segments, but this operator takes {signature.segments}")


class Parameter:
    """An argument of the signature, with what can be worked out before any call."""

    __slots__ = ("_dims", "_per_segment", "_rows", "dtype", "name")

    def __init__(self, argument: Argument) -> None:
        self.name, self.dtype = argument.name, np.dtype(argument.dtype)
        self._per_segment = argument.layout == "per_segment"
        self._rows = str(argument.dims[0]) if argument.layout == "packed" else None
        self._dims = tuple(dim for dim in argument.dims if isinstance(dim, int))

    def shape(self, batch: Batch) -> tuple[int, ...]:
        if self._rows:
            return (batch.offsets[self._rows][-1], *self._dims)
        return (batch.segments, *self._dims) if self._per_segment else self._dims

    def view(self, value: Any, name: str | None = None) -> Array:
        values = value if type(value) is np.ndarray else view_of(name or self.name, value)
        if values.dtype != self.dtype:
            raise InputError(f"{name or self.name} must have dtype {self.dtype}, not {values.dtype}")
        return values

    def check_shape(self, actual: tuple[int, ...], batch: Batch, name: str | None = None) -> None:
        expected, name = self.shape(batch), name or self.name
        if actual == expected:
            return
        if self._rows and len(actual) == len(expected) and actual[1:] == expected[1:]:
            raise InputError(f"{self._rows} must end at the {actual[0]} rows of {name}, not at {expected[0]}")
        raise InputError(f"{name} must have shape {list(expected)}, not {list(actual)}")

    def check_constant(self, actual: tuple[int, ...], segments: int | None) -> None:
        """As much of the shape as is known before there is a batch."""
        lead = ["T"] if self._rows else [segments or "B"] if self._per_segment else []
        expected = [*lead, *self._dims]
        if len(actual) != len(expected) or any(a != e for a, e in zip(actual, expected, strict=True) if type(e) is int):
            raise InputError(f"{self.name} must have shape [{', '.join(map(str, expected))}], not {list(actual)}")
