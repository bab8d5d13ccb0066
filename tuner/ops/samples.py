"""The sizes of a program's tensors in a batch, the work that it takes, and seeded inputs for it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.distributions import IndexLaw
from ragtune.runtime.arrays import Array, dtype_named
from tuner.ops import ir
from tuner.ops.indices import DISTINCT, UNIFORM, draw_indices, draw_scores
from tuner.ops.ir import SEGMENT, Program, Tensor

Lengths = Mapping[str, NDArray[np.int64]]
"""One batch: the lengths of its segments, by offsets argument."""

_ALIGNMENT = 64
_ELEMENT_WORK = 16
"""An element that is read, or computed outside a contraction, costs about this many multiply-adds."""
_SEGMENT_WORK = 1000
_SMALL_CALL_SIZE = 509
_SMALL_INTEGERS = 100
_SKIPPED_SHARE = 0.1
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


def with_room_for(program: Program, lengths: Lengths) -> Program:
    """With a pool and a table that hold all of this batch's pages. Pools grow in steps, so that batches share them."""
    dims = dict(program.dims)
    for tensor in program.inputs:
        if tensor.pages:
            pages = pages_needed(program, tensor, lengths)
            step = 1 << max(int(pages.sum()).bit_length() - 3, 0)
            needs = {tensor.dims[1]: pages.max(initial=0), str(tensor.index_into): -(-pages.sum() // step) * step}
            for name, size in needs.items():
                if typical := dims[name].typical:
                    dims[name] = replace(dims[name], typical=max(typical, int(size)))
    return program if dims == program.dims else replace(program, dims=dims)


def pages_needed(program: Program, table: Tensor, lengths: Lengths) -> NDArray[np.int64]:
    assert table.pages
    return -(-np.asarray(lengths[str(program.dims[table.pages[0]].offsets)]) // table.pages[1])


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
    program, layout = with_room_for(program, lengths), program.layout(tensor)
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


def batch_bytes(program: Program, lengths: Lengths) -> int:
    """Of what each batch needs for itself: all but the weights."""
    tensors = [tensor for tensor in program.inputs if not is_weight(program, tensor)]
    return sum(bytes_of(program, tensor, lengths) for tensor in (*tensors, *program.results))


def work_of(program: Program, lengths: Lengths, in_numpy: bool = False) -> NDArray[np.float64]:
    """Roughly what each segment costs, in multiply-adds. It sizes samples and time limits, and ranks nothing.

    NumPy must copy the weights that each row picks for itself, where a kernel reads them in place.
    """
    work = np.full(segment_count(lengths), float(_SEGMENT_WORK))
    for tensor in program.inputs:
        if program.layout(tensor) != "shared":
            work += _ELEMENT_WORK * elements(program, tensor.dims, lengths)
    for statement in program.statements:
        target, value = statement.target, statement.value
        computed = elements(program, value.indices if isinstance(value, ir.Scatter) else target.dims, lengths)
        is_computed_once = target.batch_wide and not isinstance(value, ir.Scatter)
        shared_by = max(len(work), 1) if is_computed_once else 1
        work += _ELEMENT_WORK * computed / shared_by
        for node in ir.walk(statement.value):
            if isinstance(node, ir.Reduce):
                contracts = node.op == "sum" and isinstance(node.term, ir.Apply) and node.term.op == "*"
                indices = ir.free_indices(node.term) | ir.free_indices(node) | {node.index}
                reads = (each for each in ir.walk(node.term) if isinstance(each, ir.Read))
                picks = any(each.indices == indices and any(map(ir.is_gather, each.subscripts)) for each in reads)
                contracts = contracts and not (in_numpy and picks)
                if isinstance(node, ir.Rank):
                    indices -= {node.rank}
                span = elements(program, sorted(indices), lengths) / shared_by
                work += span if contracts else _ELEMENT_WORK * span
    return work


def is_weight(program: Program, tensor: Tensor) -> bool:
    return program.layout(tensor) in ("shared", "per_segment")


def sample_offsets(program: Program, lengths: Lengths) -> dict[str, Array]:
    return {name: np.concatenate([[0], np.cumsum(lengths[name])]).astype(np.int64) for name in program.offsets}


def sample_sizes(program: Program) -> dict[str, Array]:
    """Those that a call takes by name."""
    return {name: np.array(program.dims[name].typical, np.int64) for name in program.named_sizes}


def sample_indices(
    program: Program, tensor: Tensor, lengths: Lengths, rng: np.random.Generator, law: IndexLaw | None = None
) -> Array:
    """Each segment's stay inside that segment's extent. Pages are distinct, unless the law says otherwise."""
    shape, into = shape_of(program, tensor, lengths), program.dims[str(tensor.index_into)]
    extents = np.maximum(elements(program, [into.name], lengths), 1).astype(np.int64)
    if tensor.pages:
        used = np.arange(shape[1]) < pages_needed(program, tensor, lengths)[:, None]
        values = np.full(shape, -1)
        values[used] = draw_indices(law or DISTINCT, extents[:1], used.sum(keepdims=True)[0], rng) if used.any() else 0
    elif into.ragged and program.layout(tensor) != "shared":
        values = draw_indices(law or UNIFORM, extents, elements(program, tensor.dims, lengths).astype(np.int64), rng)
    else:
        extent = extents.min() if len(extents) else into.size or into.typical or 1
        values = draw_indices(law or UNIFORM, np.array([extent]), np.array([math.prod(shape)]), rng)
    if tensor.skip is not None:
        values[rng.random(values.shape) < _SKIPPED_SHARE] = tensor.skip
    return values.reshape(shape)


def integer_range(tensor: Tensor) -> tuple[int, int]:
    """The least and the greatest value that it may hold."""
    if tensor.bits:
        return -(1 << tensor.bits - 1), (1 << tensor.bits - 1) - 1
    return (0, 1) if tensor.dtype == "bool" else (int(np.iinfo(tensor.dtype).min), int(np.iinfo(tensor.dtype).max))


def sample_tensor(
    program: Program,
    tensor: Tensor,
    lengths: Lengths,
    seed: int,
    spread: Spread | None = None,
    law: IndexLaw | None = None,
) -> Array:
    program, spread = with_room_for(program, lengths), spread or Spread()
    rng = np.random.default_rng([seed, zlib.crc32(tensor.name.encode())])
    array = aligned_empty(shape_of(program, tensor, lengths), dtype_of(tensor))
    if tensor.index_into:
        array[...] = sample_indices(program, tensor, lengths, rng, law)
        return array
    if tensor.is_integer:
        low, high = integer_range(tensor) if array.itemsize == 1 else (0, _SMALL_INTEGERS - 1)
        array[...] = rng.integers(low, high, array.shape, array.dtype, endpoint=True)
        return array
    if law and array.ndim:
        array[...] = draw_scores(tensor.name, law, array.shape, rng)
        return array
    # Matrices are scaled as a layer's weights are, which keeps activations in the range where they bend.
    matrix = is_weight(program, tensor) and len(set(tensor.dims) - {SEGMENT}) > 1
    values = rng.standard_normal(min(array.size, _MOST_DRAWN), np.float32)
    values *= spread.width / (math.sqrt(array.shape[-1] or 1) if matrix else 1) / _size_beside(program, tensor)
    if spread.positive:
        values = np.abs(values)
    flat = array.reshape(-1)
    for start in range(0, array.size, _MOST_DRAWN):
        flat[start : start + _MOST_DRAWN] = values[: array.size - start]
    return array


def _size_beside(program: Program, scales: Tensor) -> float:
    """Of the stored integers that this tensor scales, and of the rows that they lie in beyond its own."""
    for node in program.nodes():
        match node:
            case ir.Apply(op="*", args=(ir.Read() as stored, ir.Read(tensor=scales.name) as scale)):
                tensor = program.tensor(stored.tensor)
                if tensor.dtype == "int8" and scale.indices <= stored.indices and scales.dims and tensor.dims:
                    row, groups = (
                        program.dims[t.dims[-1]].size or 1 if t.dims[-1] != SEGMENT else 1 for t in (tensor, scales)
                    )
                    return integer_range(tensor)[1] / 2 * math.sqrt(max(row / groups, 1))
    return 1.0


def sample_inputs(program: Program, lengths: Lengths, seed: int = 0, spread: Spread | None = None) -> dict[str, Array]:
    """Every argument of a call, offsets included."""
    tensors = {tensor.name: sample_tensor(program, tensor, lengths, seed, spread) for tensor in program.inputs}
    return tensors | sample_offsets(program, lengths) | sample_sizes(program)


class Sampler:
    """Inputs for many batches, which share one copy of each weight."""

    def __init__(
        self, program: Program, spread: Spread | None = None, laws: Mapping[str, IndexLaw] | None = None
    ) -> None:
        """`laws` are a workload's, by input."""
        self._program, self._spread, self._laws = program, spread, laws or {}
        self._weights: dict[tuple[str, tuple[int, ...]], Array] = {}

    def inputs(self, lengths: Lengths, seed: int, small_tables: bool = False) -> dict[str, Array]:
        program = with_small_tables(self._program) if small_tables else self._program
        arrays = sample_offsets(program, lengths) | sample_sizes(program)
        for tensor in program.inputs:
            law = self._laws.get(tensor.name)
            if is_weight(program, tensor) and not tensor.index_into:
                key = (tensor.name, shape_of(program, tensor, lengths))
                if key not in self._weights:
                    self._weights[key] = sample_tensor(program, tensor, lengths, 0, self._spread, law)
                arrays[tensor.name] = self._weights[key]
            else:
                arrays[tensor.name] = sample_tensor(program, tensor, lengths, seed, self._spread, law)
        return arrays
