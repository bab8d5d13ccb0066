"""The sizes of a program's tensors in a batch, the work that it takes, and seeded inputs for it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.runtime.arrays import Array, dtype_named
from tuner.ops import ir
from tuner.ops.ir import SEGMENT, Program, Tensor

Lengths = Mapping[str, NDArray[np.int64]]
"""One batch: the lengths of its segments, by offsets argument."""

_ALIGNMENT = 64
_ELEMENT_WORK = 16
"""An element that is read, or computed outside a contraction, costs about this many multiply-adds."""
_SEGMENT_WORK = 1000
_SMALL_CALL_SIZE = 509
_SMALL_INTEGERS = 100
_MOST_DRAWN = 8_388_593
"""A larger tensor repeats after this many values, since drawing is far slower than copying. A prime, so rows differ."""


@dataclass(frozen=True)
class Spread:
    """How input values are drawn: from a normal distribution this wide, or from its positive half."""

    width: float = 1.0
    positive: bool = False


def with_small_tables(program: Program) -> Program:
    """For calls that are only checked: where a size is given at the call, any will do."""
    small = {
        n: replace(dim, typical=min(dim.typical, _SMALL_CALL_SIZE)) for n, dim in program.dims.items() if dim.typical
    }
    return replace(program, dims={**program.dims, **small})


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    return dtype_named(tensor.dtype)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array that starts on a cache line, so that no timing depends on the allocator's luck."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def segment_count(lengths: Lengths) -> int:
    return len(next(iter(lengths.values())))


def elements(program: Program, names: Sequence[str], lengths: Lengths) -> NDArray[np.float64]:
    """How many elements these dimensions span in each segment. Floats, since a workload may be absurdly big."""
    count = np.ones(segment_count(lengths))
    for name in names:
        if name != SEGMENT:
            dim = program.dims[name]
            extent: Any = lengths[dim.offsets] if dim.offsets else dim.size or dim.typical
            count *= (extent + 1) / 2 if dim.upto in names else extent
    return count


def shape_of(program: Program, tensor: Tensor, lengths: Lengths) -> tuple[int, ...]:
    layout = program.layout(tensor)
    if layout == "flat":
        return (int(elements(program, tensor.dims, lengths).sum()),)
    dims = [program.dims[name] for name in tensor.dims if name != SEGMENT]
    sizes = tuple(int(lengths[dim.offsets].sum()) if dim.offsets else dim.size or dim.typical or 0 for dim in dims)
    return (segment_count(lengths), *sizes) if layout == "per_segment" else sizes


def bytes_of(program: Program, tensor: Tensor, lengths: Lengths) -> int:
    return math.prod(shape_of(program, tensor, lengths)) * dtype_of(tensor).itemsize


def total_bytes(program: Program, lengths: Lengths) -> int:
    """Of a call's inputs and its results."""
    return sum(bytes_of(program, tensor, lengths) for tensor in program.arguments)


def work_of(program: Program, lengths: Lengths) -> NDArray[np.float64]:
    """Roughly what each segment costs, in multiply-adds. It sizes samples and time limits, and ranks nothing."""
    work = np.full(segment_count(lengths), float(_SEGMENT_WORK))
    for tensor in program.inputs:
        if program.layout(tensor) != "shared":
            work += _ELEMENT_WORK * elements(program, tensor.dims, lengths)
    for statement in program.statements:
        work += _ELEMENT_WORK * elements(program, statement.target.dims, lengths)
        for node in ir.walk(statement.value):
            if isinstance(node, ir.Reduce):
                contracts = node.op == "sum" and isinstance(node.term, ir.Apply) and node.term.op == "*"
                span = elements(program, sorted(ir.free_indices(node) | {node.index}), lengths)
                work += span if contracts else _ELEMENT_WORK * span
    return work


def is_weight(program: Program, tensor: Tensor) -> bool:
    return program.layout(tensor) in ("shared", "per_segment")


def sample_offsets(program: Program, lengths: Lengths) -> dict[str, Array]:
    return {name: np.concatenate([[0], np.cumsum(lengths[name])]).astype(np.int64) for name in program.offsets}


def sample_tensor(program: Program, tensor: Tensor, lengths: Lengths, seed: int, spread: Spread | None = None) -> Array:
    spread = spread or Spread()
    rng = np.random.default_rng([seed, zlib.crc32(tensor.name.encode())])
    array = aligned_empty(shape_of(program, tensor, lengths), dtype_of(tensor))
    if tensor.index_into:
        # Each segment's integers stay inside that segment's extent.
        extents = np.maximum(elements(program, [tensor.index_into], lengths), 1).astype(np.int64)
        if program.layout(tensor) == "shared":
            array[...] = rng.integers(0, extents.min() if len(extents) else 1, array.shape)
        else:
            bounds = np.repeat(extents, elements(program, tensor.dims, lengths).astype(np.int64))
            array[...] = rng.integers(0, bounds).reshape(array.shape)
        return array
    if tensor.is_integer:
        array[...] = rng.integers(0, _SMALL_INTEGERS, array.shape)
        return array
    # Matrices are scaled as a layer's weights are, which keeps activations in the range where they bend.
    matrix = is_weight(program, tensor) and len(set(tensor.dims) - {SEGMENT}) > 1
    values = rng.standard_normal(min(array.size, _MOST_DRAWN), np.float32)
    values *= spread.width / (math.sqrt(array.shape[-1]) if matrix else 1)
    if spread.positive:
        values = np.abs(values)
    flat = array.reshape(-1)
    for start in range(0, array.size, _MOST_DRAWN):
        flat[start : start + _MOST_DRAWN] = values[: array.size - start]
    return array


def sample_inputs(program: Program, lengths: Lengths, seed: int = 0, spread: Spread | None = None) -> dict[str, Array]:
    """Every argument of a call, offsets included."""
    tensors = {tensor.name: sample_tensor(program, tensor, lengths, seed, spread) for tensor in program.inputs}
    return tensors | sample_offsets(program, lengths)


class Sampler:
    """Inputs for many batches, which share one copy of each weight."""

    def __init__(self, program: Program, spread: Spread | None = None) -> None:
        self._program, self._spread = program, spread
        self._weights: dict[tuple[str, tuple[int, ...]], Array] = {}

    def inputs(self, lengths: Lengths, seed: int, small_tables: bool = False) -> dict[str, Array]:
        program = with_small_tables(self._program) if small_tables else self._program
        arrays = sample_offsets(program, lengths)
        for tensor in program.inputs:
            if is_weight(program, tensor) and not tensor.index_into:
                key = (tensor.name, shape_of(program, tensor, lengths))
                if key not in self._weights:
                    self._weights[key] = sample_tensor(program, tensor, lengths, 0, self._spread)
                arrays[tensor.name] = self._weights[key]
            else:
                arrays[tensor.name] = sample_tensor(program, tensor, lengths, seed, self._spread)
        return arrays
