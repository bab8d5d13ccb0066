"""Several tiny segments side by side in the lanes. They go through a group's stages in registers, with no branch.

A segment's result never depends on its neighbours, so it is the same however the batch is cut into tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tuner.backends.codegen.storage import stored_kind
from tuner.backends.codegen.terms import Terms
from tuner.backends.codegen.tir import Int, Span, Value, select
from tuner.backends.cpu import llvm, vector_math
from tuner.backends.cpu.llvm import Pointer
from tuner.backends.cpu.memory import Segment
from tuner.backends.cpu.nodes import SegmentsInLanes
from tuner.backends.cpu.reductions import Merge, finished, merge_of
from tuner.backends.cpu.tiny_segments import Shape, shape_of, whole_vector
from tuner.lowering.algebra import evaluate
from tuner.lowering.nest import Group
from tuner.lowering.stages import TOTAL, Loops, scales_its_terms
from tuner.ops.ir import Expr, Index, Length, Read, Reduce


def emit_tiny_segments(batch: Segment, group: Group, node: SegmentsInLanes, segments: Span) -> Value:
    """Compute those of the segments that are tiny. The result says whether any other is left."""
    code, count = batch.code, node.segments
    (name,) = batch.symbols.program.offsets
    offsets, left = Pointer.at(code.load(batch.frame + batch.layout.extents[name]), "int64"), code.variable(0)
    with code.loop(*segments, count) as first:
        real = llvm.first_lanes(llvm.least(segments[1] - first, count), count)
        lengths = code.let(code.load(offsets + first + 1, count, real) - code.load(offsets + first, count, real))
        long = lengths > node.rows
        left.set(left.get() | llvm.any_lane(long).cast("int64"))
        with code.when(llvm.any_lane(real & ~long)):
            starts = [code.load(offsets + llvm.least(first + n, segments[1])) for n in range(count)]
            own = code.let(select(real & ~long, lengths.cast("int32"), -1))
            turn = _Turn(batch, node, first, starts, own)
            for stage in group.stages:
                assert isinstance(stage, Loops)
                turn.compute(stage)
    return left.get() > 0


@dataclass
class _Turn:
    """The segments that share the lanes, and the tensors that have been loaded or computed for them."""

    batch: Segment
    node: SegmentsInLanes
    first: Value
    starts: Sequence[Value]
    lengths: Value
    """-1 for a segment that is not computed here."""
    held: dict[str, Value] = field(default_factory=dict)

    def shape(self, indices: Sequence[str]) -> Shape:
        return shape_of((self.batch.symbols.dims[name] for name in indices), self.node.rows)

    def places(self, shape: Shape) -> list[tuple[int, int]]:
        """Each lane's segment, and its place in that. A lane past the end repeats an earlier one."""
        count, used = self.node.segments, (shape.rows or 1) * shape.width
        lanes = range(whole_vector(count * shape.stride))
        return [(lane // shape.stride % count, lane % shape.stride % used) for lane in lanes]

    def lengths_in(self, shape: Shape) -> Value:
        return self.batch.code.let(self.lengths.pick([segment for segment, _ in self.places(shape)]))

    def real_rows(self, shape: Shape, segment: int) -> Value:
        return llvm.ramp(shape.stride) // shape.width < self.lengths.pick([segment] * shape.stride)

    def is_shared(self, name: str) -> bool:
        symbols = self.batch.symbols
        return symbols.is_argument(name) and symbols.program.layout(symbols.program.tensor(name)) == "shared"

    def tensor(self, name: str) -> Value:
        if name not in self.held:
            code = self.batch.code
            parts = [code.load(pointer, mask.lanes, mask) for pointer, mask in self._parts(name)]
            self.held[name] = code.let(vector_math.widen(vector_math.joined(code, parts)))
        return self.held[name]

    def _parts(self, name: str) -> list[tuple[Pointer, Value]]:
        """Where each part of an argument's vector lies, and which of its lanes are real."""
        batch, tensor = self.batch, self.batch.symbols.tensors[name]
        base = Pointer.at(batch.code.load(batch.frame + batch.layout.arguments[name]), stored_kind(tensor.dtype))
        shape = self.shape(tensor.dims)
        if shape.rows:
            # A CPU sees no stream in masked loads that overlap. Segments are taken to be about two thirds full.
            batch.code.prefetch_stream(base + self.starts[0] * shape.width, len(self.starts) * shape.stride * 2 // 3)
            return [(base + start * shape.width, self.real_rows(shape, n)) for n, start in enumerate(self.starts)]
        if self.is_shared(name):
            return [(base, llvm.first_lanes(shape.width, whole_vector(shape.width)))]
        lengths = self.lengths_in(shape)
        real = llvm.first_lanes(self.node.segments * shape.width, lengths.lanes) & (lengths >= 0)
        return [(base + self.first * shape.width, real)]

    def compute(self, stage: Loops) -> None:
        code, target = self.batch.code, stage.target
        terms = _LaneTerms(self.batch, self, target.dims)
        if stage.reduction:
            terms.known[TOTAL] = code.let(self._reduce(stage.reduction, target.dims))
        self.held[target.name] = value = code.let(terms.number(stage.value).spread(terms.lanes))
        for number, (pointer, mask) in enumerate(self._parts(target.name) if target.name in self._outputs else ()):
            part = value.pick(range(number * mask.lanes, (number + 1) * mask.lanes))
            self._store(pointer, code.let(vector_math.narrow(code, part, pointer.kind)), mask)

    def _store(self, pointer: Pointer, value: Value, mask: Value) -> None:
        """With AVX2 a masked store is slow, on AMD's cores most of all. One row a segment seldom needs the mask."""
        code = self.batch.code
        if value.lanes > code.isa.lanes or code.isa.name == "avx512":
            code.store(pointer, value, mask)
            return
        with code.when(llvm.any_lane(~mask)):
            code.store(pointer, value, mask)
        with code.otherwise():
            code.store(pointer, value)

    @property
    def _outputs(self) -> Sequence[str]:
        return self.batch.symbols.program.outputs

    def _reduce(self, reduction: Reduce, indices: tuple[str, ...]) -> Value:
        code, terms = self.batch.code, _LaneTerms(self.batch, self, (reduction.index, *indices))
        shape, (neutral, merge) = terms.shape, merge_of(self.batch.symbols, reduction)
        weight = 1 / whole_vector(self.node.rows) if scales_its_terms(reduction) else 1.0
        real = llvm.ramp(terms.lanes) % shape.stride // shape.width < self.lengths_in(shape)
        count = self.lengths_in(self.shape(indices))
        if reduction.condition is not None:
            real = real & terms.test(reduction.condition).spread(terms.lanes)
            count = self._fold(code.let(real.cast("int32")), shape, Value.__add__)
        term = code.let(select(real, terms.number(reduction.term).spread(terms.lanes) * weight, neutral))
        return finished(reduction.op, self._fold(term, shape, merge), count, weight)

    def _fold(self, value: Value, shape: Shape, merge: Merge) -> Value:
        """Merge each segment's rows, half with half. The segments move closer as they shrink, and share the work."""
        while shape.rows:
            half = shape.rows // 2
            halved = replace(shape, rows=half if half > 1 else None)
            low = [segment * shape.stride + place for segment, place in self.places(halved)]
            high = [lane + half * shape.width for lane in low]
            value, shape = self.batch.code.let(merge(value.pick(low), value.pick(high))), halved
        return value


class _LaneTerms(Terms[Value]):
    """Terms with a lane for each segment and each value of these indices."""

    def __init__(self, batch: Segment, turn: _Turn, indices: Sequence[str]) -> None:
        self.segment, self.indices, self.known, self._turn = batch, {}, {}, turn
        self.shape = turn.shape(indices)
        self._segments, places = np.array(turn.places(self.shape)).T
        self.lanes = len(places)
        sizes = [*filter(None, [self.shape.rows]), *self.shape.sizes]
        elements = np.array(list(itertools.product(*map(range, sizes))), int)[places]
        self._values: dict[Expr, object] = {Index(name): elements[:, at] for at, name in enumerate(indices)}

    def at(self, indices: Mapping[str, Int]) -> Self:
        raise TypeError("every index of a tiny segment is in the lanes")

    def read(self, read: Read) -> Value:
        turn = self._turn
        shape, place = turn.shape(self.segment.symbols.tensors[read.tensor].dims), np.zeros(self.lanes, int)
        for subscript, size in zip(read.subscripts, [*filter(None, [shape.rows]), *shape.sizes], strict=True):
            place = place * size + evaluate(subscript, self._values)
        place += 0 if turn.is_shared(read.tensor) else self._segments * shape.stride
        return turn.batch.code.let(turn.tensor(read.tensor).pick(place.tolist()))

    def integer(self, expr: Expr) -> Value:
        if isinstance(expr, Length) and self.segment.symbols.dims[expr.dim].ragged:
            return self._turn.lengths_in(self.shape).cast("int64")
        return super().integer(expr)

    def _index(self, name: str) -> Value:
        values = np.asarray(self._values[Index(name)]).tolist()
        return llvm.ramp(whole_vector(max(values) + 1), "int64").pick(values)
