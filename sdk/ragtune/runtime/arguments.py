"""Checks of a call's arguments against the signature. Native code trusts what passes here."""

from __future__ import annotations

import math
import operator
import reprlib
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.limits import MAX_INTEGER
from ragtune.runtime.arrays import INT64, NUMBERS, Array, dtype_named, index_bound, is_dense, read_offsets, view_of
from ragtune.runtime.manifest import Argument, Signature
from ragtune.runtime.memory import LONG_ROW, ReusedMemory

Shape = tuple[int, ...]


class Batch:
    """The offsets of one call, and the sizes that its inputs' shapes give."""

    __slots__ = ("offsets", "segments", "sizes")
    has_lengths = True
    """False where only each row of offsets' total is known."""

    def __init__(self, signature: Signature, given: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        first = signature.offsets[0]
        if first not in given:
            given = {first: [0, _triangle_side(signature.inputs[0].name, shapes)]}
        self.offsets: dict[str, array[int]] = {}
        segments = {}
        for name in signature.offsets:
            self.offsets[name] = offsets = read_offsets(name, given[name])
            segments[name] = len(offsets) - 1
        self.settle(signature, segments, given, shapes)

    def settle(
        self, signature: Signature, segments: Mapping[str, int], given: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> None:
        """`given` has the sizes that the call takes by name."""
        first = signature.offsets[0]
        self.sizes: dict[str, int] = {}
        for name in signature.sizes:
            named = name in signature.named_sizes
            self.sizes[name] = _named_size(name, given[name]) if named else _size(name, signature, shapes)
        self.segments: int = segments[first]
        for name, count in segments.items():
            if count != self.segments:
                raise InputError(f"{name} has {count} segments, but {first} has {self.segments}")
        if signature.segments not in (None, self.segments):
            raise InputError(f"{first} has {self.segments} segments, but this operator takes {signature.segments}")

    def extents(self, dim: int | str) -> Array:
        """A dimension's extent in each segment. Floats, so that a product of them cannot wrap round."""
        if dim in self.offsets:
            return np.diff(np.frombuffer(self.offsets[str(dim)], np.int64)).astype(np.float64)
        return np.full(self.segments, float(dim if isinstance(dim, int) else self.sizes[dim]))


def _triangle_side(name: str, shapes: Mapping[str, Shape]) -> int:
    count = math.prod(shapes[name])
    side = (math.isqrt(8 * count + 1) - 1) // 2
    if len(shapes[name]) != 1 or side * (side + 1) // 2 != count:
        raise InputError(f"{name} must be a triangle packed by rows, of shape [n(n+1)/2], not {list(shapes[name])}")
    return side


def size_axis(name: str, signature: Signature) -> tuple[str, int]:
    """The first input that has this size, and the axis."""
    argument = next(each for each in signature.inputs if name in each.dims and each.layout != "flat")
    return argument.name, argument.dims.index(name) + (argument.layout == "per_segment")


def _size(name: str, signature: Signature, shapes: Mapping[str, Shape]) -> int:
    """If its input has the wrong rank, that one's own check says so."""
    source, axis = size_axis(name, signature)
    return shapes[source][axis] if axis < len(shapes[source]) else 0


def _named_size(name: str, value: Any) -> int:
    try:
        size = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = -1
    if not 0 <= size <= MAX_INTEGER:
        raise InputError(f"{name} is a size: a whole number from 0 to {MAX_INTEGER}, not {reprlib.repr(value)}")
    return size


def _label(argument: Argument, signature: Signature) -> str:
    for at, output in enumerate(signature.outputs):
        if output is argument:
            return "out" if len(signature.outputs) == 1 else f"out[{at}]"
    return argument.name


class ArgumentLayout:
    """The shape of an argument of the signature, with what can be worked out before any call."""

    __slots__ = (
        "_argument",
        "_fixed",
        "_rest",
        "_rows",
        "_signature",
        "bits",
        "index_into",
        "is_static",
        "label",
        "name",
    )

    def __init__(self, argument: Argument, signature: Signature) -> None:
        self.name, self.index_into, self.bits = argument.name, argument.index_into, argument.bits
        self.label = _label(argument, signature)
        """What a caller knows it as."""
        self._argument, self._signature = argument, signature
        self._rows = str(argument.dims[0]) if argument.layout == "packed" else None
        self._rest = rest = argument.dims[1:] if self._rows else argument.dims
        sizes = tuple(dim for dim in rest if isinstance(dim, int))
        self._fixed = sizes if len(sizes) == len(rest) else None
        self.is_static = argument.layout == "shared" and self._fixed is not None and not self.index_into
        """No batch bears on it, so `check_constant` is its whole check."""

    def shape(self, batch: Batch) -> Shape:
        if self._rows and self._fixed is not None:  # the usual case
            return (batch.offsets[self._rows][-1], *self._fixed)
        dims, layout, rest = self._argument.dims, self._argument.layout, self._fixed
        if layout in ("flat", "triangle"):
            if layout == "flat" and self._signature.one_matrix:
                return tuple(int(batch.extents(dim)[0]) for dim in dims)
            return (int(self._elements(batch).sum()),)
        if rest is None:
            rest = tuple(dim if isinstance(dim, int) else batch.sizes[dim] for dim in self._rest)
        if self._rows:
            return (batch.offsets[self._rows][-1], *rest)
        return (batch.segments, *rest) if layout == "per_segment" else rest

    def _elements(self, batch: Batch) -> Array:
        extents = [batch.extents(dim) for dim in self._argument.dims]
        if self._argument.layout == "triangle":
            return extents[0] * (extents[0] + 1) / 2  # type: ignore[no-any-return]
        return math.prod(extents, start=np.ones(batch.segments))

    def _is_flattened(self, actual: Shape, expected: Shape) -> bool:
        return self._argument.layout == "flat" and actual == (math.prod(expected),)

    def check_shape(self, actual: Shape, batch: Batch) -> None:
        expected = self.shape(batch)
        if actual == expected or self._is_flattened(actual, expected):
            return
        if self._rows and len(actual) == len(expected) and actual[1:] == expected[1:]:
            raise InputError(f"{self._rows} must end at the {actual[0]} rows of {self.name}, not at {expected[0]}")
        hint = ": it is flat, segment after segment" if self._argument.layout == "flat" and len(expected) == 1 else ""
        raise InputError(f"{self.name} must have shape {list(expected)}, not {list(actual)}{hint}")

    def check_destination(self, out: Any, batch: Batch) -> None:
        """`out` is an array, or a tensor on a device."""
        expected = self.shape(batch)
        if out.shape != expected and not self._is_flattened(out.shape, expected):
            raise InputError(f"{self.label} must have shape {list(expected)}, not {list(out.shape)}")
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise InputError(f"{self.label} is read-only")

    def check_indices(self, values: Array, batch: Batch) -> None:
        into = self._argument.index_into or 0
        limits: Any
        used = self._used_pages(values.shape, batch) if self._argument.pages else None
        if into not in batch.offsets:
            limits = into if isinstance(into, int) else batch.sizes[into]
            if index_bound(values) <= limits:
                return
        elif not batch.has_lengths:
            return
        elif self._argument.layout == "shared":
            limits = batch.extents(into).min(initial=math.inf)
        else:
            limits = np.repeat(batch.extents(into), self._elements(batch).astype(np.int64))
        flat = values.reshape(-1).view(np.uint64)  # negatives become huge
        outside = flat >= limits
        if self._argument.skip is not None:
            outside &= values.reshape(-1) != self._argument.skip
        if used is not None:
            outside &= used.reshape(-1)
        if outside.any():
            at = int(outside.argmax())
            place, limit = [int(n) for n in np.unravel_index(at, values.shape)], np.broadcast_to(limits, flat.shape)[at]
            raise InputError(
                f"{self.name}{place} is {values.flat[at]}, but it indexes a dimension of size {int(limit)}"
            )

    def _used_pages(self, shape: Shape, batch: Batch) -> Array:
        assert self._argument.pages
        offsets, size = self._argument.pages
        lengths = batch.extents(offsets)
        if (short := lengths > shape[1] * size).any():
            at = int(short.argmax())
            room = f"{self.name}[{at}] has {shape[1]} pages of {size}"
            raise InputError(f"{room}, but {offsets} gives that segment {int(lengths[at])} rows")
        return np.arange(shape[1]) * size < lengths[:, None]

    def check_bits(self, values: Array) -> None:
        limit = 1 << (self.bits or 8) - 1
        if values.min(initial=0) < -limit or values.max(initial=0) >= limit:
            place = [int(n) for n in np.unravel_index(((values < -limit) | (values >= limit)).argmax(), values.shape)]
            raise InputError(
                f"{self.name}{place} is {values[*place]}, but int{self.bits} is from {-limit} to {limit - 1}"
            )

    def check_constant(self, actual: Shape) -> None:
        """As much of the shape as is known before there is a batch."""
        if self._argument.layout in ("flat", "triangle"):
            return
        lead = [self._signature.segments or "B"] if self._argument.layout == "per_segment" else []
        expected = [*lead, *("T" if dim in self._signature.offsets else dim for dim in self._argument.dims)]
        if len(actual) != len(expected) or any(a != e for a, e in zip(actual, expected, strict=True) if type(e) is int):
            raise InputError(f"{self.name} must have shape [{', '.join(map(str, expected))}], not {list(actual)}")


class Parameter(ArgumentLayout):
    """An argument that is an array in the CPU's memory."""

    __slots__ = ("dtype",)

    def __init__(self, argument: Argument, signature: Signature) -> None:
        super().__init__(argument, signature)
        self.dtype = dtype_named(argument.dtype)

    def view(self, value: Any, copies: ReusedMemory | None = None) -> Array:
        """Indices of another type become int64, in `copies` if it is given."""
        if isinstance(value, NUMBERS) and not self._argument.dims and self._argument.layout == "shared":
            return self._scalar(value)
        if self.index_into and isinstance(value, (list, tuple)):
            value = np.asarray(value, None if value else np.int64)
        values = value if type(value) is np.ndarray else view_of(self.label, value)
        if self.index_into and values.dtype.kind in "iu":
            if copies is None or values.dtype == INT64 or values.size < LONG_ROW:
                return values.astype(INT64, copy=False)
            return copies.int64_copy(values)[0]
        if values.dtype != self.dtype:
            wanted = "hold integers" if self.index_into else f"have dtype {self.dtype}"
            raise InputError(f"{self.label} must {wanted}, not {values.dtype}")
        return values

    def check_in_place(self, value: Any) -> None:
        """Whether a kernel can read it where it lies."""
        values = view_of(self.label, value)
        if values.dtype != self.dtype or not is_dense(values):
            raise InputError(
                f"bind_view needs {self.label} as a contiguous, aligned array of {self.dtype}: bind copies any"
            )

    def _scalar(self, number: Any) -> Array:
        if self.dtype.kind not in "iub":
            try:
                with np.errstate(over="raise"):
                    return np.asarray(float(number)).astype(self.dtype)
            except (OverflowError, FloatingPointError):
                raise InputError(
                    f"{self.label} is {reprlib.repr(number)}, which is too large for {self.dtype}"
                ) from None
        low, high = (0, 1) if self.dtype.kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        if not isinstance(number, (int, np.integer, np.bool_)) or not low <= int(number) <= high:
            raise InputError(
                f"{self.label} is {self.dtype}: a whole number from {low} to {high}, not {reprlib.repr(number)}"
            )
        return np.asarray(int(number), self.dtype)
