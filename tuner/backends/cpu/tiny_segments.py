"""Which groups can take several tiny segments in one vector, and how their tensors then lie in the lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.nodes import SegmentsInLanes
from tuner.lowering.nest import Group, Nest
from tuner.lowering.stages import UNLESS, Loops, Stage
from tuner.ops.ir import SEGMENT, Apply, Dim, Index, Length, Read, Reduce, free_indices, walk

_REGISTERS = 8
"""That one tensor's vector takes, for all its segments."""
_MOST_SEGMENTS = 16
_MOST_STAGES = 12


@dataclass(frozen=True)
class Shape:
    """A segment's part of a tensor or of a term: some rows, or none, of a fixed width."""

    sizes: tuple[int, ...]
    rows: int | None

    @property
    def width(self) -> int:
        return math.prod(self.sizes)

    @property
    def stride(self) -> int:
        """Lanes from one segment to the next. Rows are loaded segment by segment, so they start a vector."""
        return whole_vector(self.rows * self.width) if self.rows else self.width


def whole_vector(lanes: int) -> int:
    return max(2, 1 << (lanes - 1).bit_length())


def shape_of(dims: Iterable[Dim], rows: int) -> Shape:
    dims = list(dims)
    return Shape(tuple(dim.size or 0 for dim in dims if not dim.ragged), rows if any(d.ragged for d in dims) else None)


def segments_in_lanes(nest: Nest, group: Group, isa: Isa, rows: int) -> SegmentsInLanes | None:
    """None unless all the group's work on segments of this many rows fits in registers."""
    symbols, private = nest.symbols, nest.private(group)
    tensors = group.targets | group.sources
    if not rows or not isa.has_masks or group.over_tokens or len(symbols.program.offsets) > 1:
        return None
    if len(group.stages) > _MOST_STAGES or not all(name in private or symbols.is_argument(name) for name in tensors):
        return None
    if nest.route_of(group) or any(symbols.tensors[name].is_integer for name in tensors):
        return None
    if not all(_is_regular(nest, stage) for stage in group.stages):
        return None
    every = [symbols.tensors[name].dims for name in tensors]
    every += [(*stage.reduced, *stage.target.dims) for stage in group.stages]
    found = [[symbols.dims[name] for name in names] for names in every]
    if any(dim.block or dim.upto or (dim.ragged and at) for dims in found for at, dim in enumerate(dims)):
        return None
    strides = [shape_of(dims, rows).stride if all(d.size or d.ragged for d in dims) else math.inf for dims in found]
    if max(strides) > _REGISTERS * isa.lanes:
        return None
    return SegmentsInLanes(rows, min(max(_REGISTERS * isa.lanes // whole_vector(int(max(strides))), 2), _MOST_SEGMENTS))


def _is_regular(nest: Nest, stage: Stage) -> bool:
    """Whether it reduces over nothing but rows, and each lane's reads are known before the call."""
    dims = nest.symbols.dims
    if not isinstance(stage, Loops):
        return False
    if stage.reduction and (type(stage.reduction) is not Reduce or not dims[stage.reduction.index].ragged):
        return False
    nodes = [node for term in stage.terms for node in walk(term)]
    if Index(SEGMENT) in nodes or any(isinstance(node, Apply) and node.op == UNLESS for node in nodes):
        return False

    def is_known(read: Read) -> bool:
        for subscript, name in zip(read.subscripts, nest.symbols.tensors[read.tensor].dims, strict=True):
            has_rows = any(dims[index].ragged for index in free_indices(subscript))
            if has_rows != dims[name].ragged or (has_rows and not isinstance(subscript, Index)):
                return False
            if any(isinstance(node, Read | Length) for node in walk(subscript)):
                return False
        return not nest.symbols.unproven(read)

    return all(map(is_known, stage.reads))
