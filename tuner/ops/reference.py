"""What a program should give, in float64. It reads the IR alone, and shares no code with any back end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ragtune.runtime.arrays import Array
from tuner.ops import ir, reference_terms
from tuner.ops.ir import SEGMENT, Program, Scatter, Statement, Tensor
from tuner.ops.reference_terms import SegmentInterpreter, exact_dtype
from tuner.ops.samples import elements, work_of

_VISIT_WORK = 2e6
"""The interpreter's own cost for a segment, in multiply-adds."""
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class ReferenceRows:
    """Part of a result: `tensor[positions]` should be `values`."""

    tensor: Tensor
    positions: NDArray[np.int64]
    values: Array
    """float64, or int64 for a result of integers."""
    edges: Sequence[int] = ()
    """That the rows were chosen with."""


def reference(program: Program, arrays: Mapping[str, ArrayLike], output: str | None = None) -> Array:
    """The whole of an output, by default the first. `arrays` are a call's arguments, offsets included."""
    rows = reference_rows(program, arrays, output=output)
    return rows.values if rows.tensor.dims else rows.values.reshape(())


def reference_rows(
    program: Program,
    arrays: Mapping[str, ArrayLike],
    work_limit: float = math.inf,
    edges: Sequence[int] = (),
    seed: int = 0,
    output: str | None = None,
    interpreter: Callable[..., SegmentInterpreter] = SegmentInterpreter,
) -> ReferenceRows:
    """All of an output if that fits `work_limit` (in multiply-adds), and otherwise a seeded sample of its rows.

    A sample has the longest segment, the first and the last row of each segment that it visits, and as room allows
    the rows that end at `edges` (tile sizes and their neighbours) before any others.
    """
    batch = _SplitArguments(program, arrays, interpreter)
    tensor = program.tensor(output or program.outputs[0])
    if tensor.batch_wide:
        with np.errstate(all="ignore"):
            whole = np.atleast_1d(batch.dense(0, tensor.name))
        return ReferenceRows(tensor, np.arange(len(whole)), whole)
    dims = [name for name in tensor.dims if name != SEGMENT]
    row_dim = next((name for name in dims if program.dims[name].ragged), None)
    flat = program.layout(tensor) == "flat"
    tail = () if flat else tuple(batch.sizes[name] for name in dims if name != row_dim)
    positions, values = [np.zeros(0, np.int64)], [np.zeros((0, *tail), exact_dtype(tensor))]

    with np.errstate(all="ignore"):
        for number, rows in _chosen_rows(batch, row_dim, work_limit, edges, np.random.default_rng(seed)):
            extents, segment = batch.extents(number), batch.segment(number)
            if row_dim is None:
                positions.append(np.array([number]))
                values.append(segment.block(tensor.name, [np.arange(extents[name]) for name in dims])[None])
                continue
            row_size = math.prod(extents[name] for name in dims if name != row_dim)
            step = max(reference_terms.BLOCK_ELEMENTS // max(row_size, 1), 1)
            blocks = [
                segment.block(tensor.name, [part if name == row_dim else np.arange(extents[name]) for name in dims])
                for part in np.split(rows, range(step, len(rows), step))
            ]
            block = np.concatenate(blocks, dims.index(row_dim))
            if flat:
                stored = batch.stored(tensor, number)
                places = (stored.cumsum() - 1).reshape(stored.shape).take(rows, dims.index(row_dim))
                kept = stored.take(rows, dims.index(row_dim))
                rows, block = places[kept], block[kept]
            positions.append(batch.starts(tensor)[number] + rows)
            values.append(block)
    return ReferenceRows(tensor, np.concatenate(positions), np.concatenate(values), edges)


class _SplitArguments:
    """A call's arguments, taken apart by segment."""

    def __init__(
        self, program: Program, arrays: Mapping[str, ArrayLike], interpreter: Callable[..., SegmentInterpreter]
    ) -> None:
        self.program, self._interpreter = program, interpreter
        self.lengths: dict[str, Array] = {name: np.diff(np.asarray(arrays[name], np.int64)) for name in program.offsets}
        self.sizes = {name: dim.size or 0 for name, dim in program.dims.items()}
        self._arrays = {tensor.name: np.asarray(arrays[tensor.name]) for tensor in program.inputs}
        self._shared: dict[str, Array] = {}
        self._tables = _gathered(program)
        self._starts: dict[str, NDArray[np.int64]] = {}
        for name, dim in program.dims.items():
            if dim.typical:
                self.sizes[name] = int(np.asarray(arrays[name])) if name in program.named_sizes else self._size_of(name)

    def segment(self, number: int) -> SegmentInterpreter:
        inputs = functools.cache(functools.partial(self.dense, number))
        return self._interpreter(self.program, number, self.extents(number), inputs)

    def extents(self, number: int) -> dict[str, int]:
        return {
            name: int(self.lengths[dim.offsets][number]) if dim.offsets else self.sizes[name]
            for name, dim in self.program.dims.items()
        }

    def starts(self, tensor: Tensor) -> NDArray[np.int64]:
        """Where each segment of a packed or flat tensor begins, along its first axis."""
        if tensor.name not in self._starts:
            ragged = [name for name in tensor.dims if self.program.dims[name].ragged]
            counts = elements(self.program, ragged, self.lengths).astype(np.int64)
            if self.program.layout(tensor) == "flat":
                counts *= math.prod(self.sizes[name] for name in tensor.dims if name not in ragged)
            self._starts[tensor.name] = np.concatenate([[0], np.cumsum(counts)])
        return self._starts[tensor.name]

    def stored(self, tensor: Tensor, number: int) -> NDArray[np.bool_]:
        """Which elements of a flat tensor's dense form are stored: all, unless it is a triangle."""
        extents = self.extents(number)
        shape = [extents[name] for name in tensor.dims]
        grid = dict(zip(tensor.dims, np.indices(shape, sparse=True), strict=True))
        stored = np.ones(shape, bool)
        for name in tensor.dims:
            if (row := self.program.dims[name].upto) in grid:
                stored &= grid[name] <= grid[row]
        return stored

    def dense(self, number: int, name: str) -> Array:
        tensor = self.program.tensor(name)
        if tensor.batch_wide:
            if name not in self._shared:
                self._shared[name] = self._batch_wide(next(s for s in self.program.statements if s.target == tensor))
            return self._shared[name]
        array = self._arrays[name]
        dtype, layout = exact_dtype(tensor), self.program.layout(tensor)
        if layout == "shared":
            if name in self._tables:
                return array  # Only the rows that are read are converted.
            if name not in self._shared:
                self._shared[name] = array.astype(dtype)
            return self._shared[name]
        if layout == "per_segment":
            return np.asarray(array[number], dtype)
        start, end = self.starts(tensor)[number : number + 2]
        if layout == "packed":
            return array[start:end].astype(dtype)
        stored = self.stored(tensor, number)
        dense = np.zeros(stored.shape, dtype)
        dense[stored] = array[start:end]
        return dense

    def _batch_wide(self, statement: Statement) -> Array:
        shape = [self.sizes[name] for name in statement.target.dims]
        if not isinstance(statement.value, Scatter):
            no_segment = self._interpreter(self.program, 0, self.sizes, functools.partial(self.dense, 0))
            return no_segment.computed(statement, [np.arange(size) for size in shape])
        total = np.zeros(shape, exact_dtype(statement.target))
        for number in np.flatnonzero(elements(self.program, statement.value.indices, self.lengths)):
            self.segment(int(number)).scatter(statement, total)
        return total

    def _size_of(self, name: str) -> int:
        program = self.program
        tensor = next(each for each in program.inputs if name in each.dims and program.layout(each) != "flat")
        return int(self._arrays[tensor.name].shape[tensor.dims.index(name)])


def _gathered(program: Program) -> set[str]:
    """The tensors that are read through integers from another."""
    reads = [node for node in program.nodes() if isinstance(node, ir.Read)]
    return {read.tensor for read in reads if sum(isinstance(node, ir.Read) for node in ir.walk(read)) > 1}


def _chosen_rows(
    batch: _SplitArguments, row_dim: str | None, limit: float, edges: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """The segments to compute, in order, and the rows of each. A result with no ragged dimension has one row."""
    work = work_of(batch.program, batch.lengths, in_numpy=True)
    counts = elements(batch.program, [row_dim] if row_dim else [], batch.lengths).astype(np.int64)
    segments = np.flatnonzero(counts)
    if (work[segments] + _VISIT_WORK).sum() <= limit or not len(segments):
        yield from ((int(number), np.arange(counts[number])) for number in segments)
        return

    least = _VISIT_WORK + work * np.minimum(_FEWEST_ROWS / np.maximum(counts, 1), 1)
    required = list(dict.fromkeys([segments[work[segments].argmax()], segments[-1], segments[0]]))
    order = np.concatenate([required, rng.permutation(np.setdiff1d(segments, required))]).astype(np.int64)
    visited = np.sort(order[: max(int(np.searchsorted(np.cumsum(least[order]), limit / 2)), len(required))])
    share = limit / 2 / work[visited].sum()
    for number in visited:
        count = int(counts[number])
        wanted = min(_FEWEST_ROWS + int(share * count), count)
        at_edges = rng.permutation([edge - 1 for edge in edges if 0 < edge <= count])[: max(wanted - 3, 0)]
        ranked = [0, count - 1, *at_edges.tolist(), *rng.choice(count, wanted, replace=False).tolist()]
        yield int(number), np.sort(list(dict.fromkeys(ranked))[:wanted])
